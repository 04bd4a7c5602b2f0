"""The built-in rewards, on answers as data sets keep them and as models write them."""

import asyncio
import json

import math_verify as library
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.config import WorkerConfig
from pipeline.serving.role import JobContext
from tests.support.processes import rollstream
from tests.support.scripted_model import save_scripted
from tests.support.serving import running
from workers.cli.build import build_engine
from workers.rewards.builtin import exact_match, last_number, math_verify
from workers.rewards.function import columns
from workers.roles.generate import Generate

each_built_in = pytest.mark.parametrize("reward", [exact_match, last_number, math_verify])


def grades(reward, answer, *texts):
    return reward(list(texts), answer=[answer] * len(texts))


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"\boxed{7{,}250}", 7250, 250),
        (r"7\,250", 7250, 250),
        (r"\$7,\!250", r"7{,}250", 250),
        ("7\N{NARROW NO-BREAK SPACE}250", "7,250", 250),
        ("Rs 12,34,567", 1234567, 567),
        ("1/4", 0.25, "3/4"),
        ("0.75", "3/4", 4),
        (r"so $-\dfrac{3}{4}$.", -0.75, 4),
        (r"\frac13", 1 / 3, 13),
        (r"2\frac{1}{2} cups", "2 1/2", 0.5),
        ("2\N{VULGAR FRACTION ONE HALF}", 2.5, 2),
        ("36 cm^2", 36, 2),
        (r"36 \text{ cm}^{2}", "36 cm²", 2),
        (r"x_1 = 90^\circ", "x = 90°", 1),
        (r"\boxed{-\$40}", -40, 40),
        ("\N{MINUS SIGN}€40", "-40", 40),
        ("5", "005", 0.00002),
        ("0.00002", 2e-05, 5),
        (r"2 \times 10^{-5}", "2e-05", -5),
        ("1e21", 1e21, 10**21 + 1),
        ("答案是-42个。", "答案是-42", 42),
        ("\uff14\uff12", 42, 2),
        ("\u0663\u066b\u0665", 3.5, 5),
        ("Ответ: 42.", [41, "42"], [41, "forty-two"]),
        ("9", "9 (pears)", "8 (pears)"),
        ("9 pears", "9 (pears in each bag)", "90 (T-shirts)"),
        ("3.5", "3.5 (cm2)", "2 (m^2)"),
        ("0.5", "1/2 (cup)", "2 (km/h)"),
        ("It is $2.5 million.", 2_500_000, 2.5),
        ("The answer is 72 - a big number", 72, 7),
        ("Total: 72\n- a total", 72, 7),
        ("he has 3 log cabins", 3, 4),
        ("12 tan shirts", 12, 2),
        ("Option b - 18", 18, -18),
        ("negative 4", -4, 4),
        ("10 000", 10_000, 0),
        ("<b>5</b>", 5, 6),
        ("2 + 5 = 7", [2, 7], [2, 5]),
        ("(after 2 steps, 7)", 7, 2),
        ("12", r"Add 5 and 7 to get $\boxed{12}$ in 1 step.", "We add 12 and then get 13."),
    ],
)
def test_last_number_reads_the_whole_number(text, right, wrong):
    assert grades(last_number, right, text) + grades(last_number, wrong, text) == [1, 0]


def test_a_part_of_a_formula_is_not_the_last_number():
    texts = r"\sqrt{2}", r"2\pi", "3^2", "2^3", r"\frac{\pi}{2}", "x/2", "2/0", "2" * 100_000
    texts += "3x + 2", "x - 2", "2 - x", "1+2i", "2i", "101_2", "3:2", r"\ln 2", r"0.\overline{2}", "5 * 2"
    assert grades(last_number, 2, *texts) == [0] * len(texts)


def test_an_element_of_a_tuple_is_not_the_last_number():
    tuples = "(5, 7)", "[5,7]", r"\left( \frac{1}{2}, 7 \right)", r"\{5, 7\}", "so (x = 5, y = 7)."
    lists = "5, 7", "5 or 7", "$x = 5$ and $y = 7$"
    assert grades(last_number, 7, *tuples) == [0] * len(tuples)
    assert grades(last_number, [2, 7], *tuples, *lists, "7") == [0] * len(tuples + lists) + [1]


@pytest.mark.parametrize(
    "answer",
    [
        *(r"3\sqrt{2}", "(1, 2)", "1,2", "2x", "1+2i", "52_8", "two", float("inf")),
        *("2 pi", "2 million", r"\boxed{2\text{ million}}", "The points are (1, 2)."),
        *("[2, 7]", "2 (million)", "2 (or 3)", "2 (x + y)", "8 (bags); 2 (pears left over)", "1:02 (p.m.)"),
        *("The two roots are 1 and 2.", "9 pears in each of 2 bags", "log 2", "2 sin x", "x > 2"),
    ],
)
def test_last_number_refuses_an_answer_that_is_not_a_number(answer):
    with pytest.raises(ValueError, match="not a number"):
        grades(last_number, answer, "2")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (27.0, ["27", "27.0"], ["28", "It is 27"]),
        ("27.0", ["27", "27.0"], ["270"]),
        (2e-05, ["0.00002", "2e-5"], ["0"]),
        ("007", ["007"], ["7"]),
        ("3.1", ["3.1"], ["3.10"]),
        (["Oslo", "Christiania"], ["Oslo", "Christiania\n"], ["oslo", ""]),
        ({"target": ["Oslo"]}, ["Oslo"], ["target"]),
        ("caf\u00e9", ["cafe\u0301"], ["cafe"]),
        (False, ["False", "false"], ["0"]),
        (0, ["0"], [""]),
    ],
)
def test_exact_match(answer, right, wrong):
    assert grades(exact_match, answer, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\$41,\!205", r"\boxed{\$41,\!205}", r"\boxed{205}"),
        (r"\$7.50", r"\boxed{7.5}", r"\boxed{7}"),
        (r"\left( 1, \frac{\pi}{3} \right)", r"\boxed{(1, \pi/3)}", r"\boxed{(\pi/3, 1)}"),
        (r"\(2\sqrt{2}\)", r"\boxed{\sqrt{8}}", r"\boxed{2}"),
        (2e-05, r"\boxed{2e-5}", r"\boxed{2e - 5}"),
        (2e-08, r"\boxed{0.00000002}", r"\boxed{0}"),
        ("2e - 5", r"\boxed{2e-5}", r"\boxed{0.00002}"),
        (27.0, "It is 27.", "It is 28."),
        ("025", "答案是25。", "答案是-25。"),
        (["1/2", "3"], r"\boxed{3}", r"\boxed{\frac{1}{}"),
        # An answer or a response is read whole.
        ("$3 x+$ $5$", "3x+5", "5"),
        ("$1$ and $2$", r"$x = \boxed{2}$ or $x = \boxed{1}$", r"\boxed{2}"),
        ("The area is $5$.", "**5**", "5 or 6"),
        ("3x+5", "The answer is 3x + 5.", "The answer is 3x + 6."),
        ("3", "So we get 3 pears.", "So we get 3x + 5."),
        ("2", r"We get \sqrt{4}", r"We get 2\sqrt{3}"),
        ("3", r"First \boxed{4}, but that is wrong: \boxed{3}", r"It is $3$. No, \boxed{\frac{1}{}}"),
        ("18", "#### 18", "<answer>19</answer>"),
        ("5", r"\boxed{\boxed{5}}", r"\boxed{5 \text{ or more}}"),
        ("5", "It is 5m long.", "So 1 rope is 5t long."),
        ("(1, 2)", "So 3 gives the point (1, 2).", "So 3 gives the point (2, 1)."),
        ("2", "(the answer is 2)", "So 3 gives the point (1, 2)."),
        ("east", "The answer is east.", "The answer is seat."),
        ("x**10", "x^{10}", "x**11"),
        ("0.5", "It is 50%.", "It is 5%."),
        ("10 000", r"\boxed{10\,000}", r"\boxed{0}"),
        ("6", r"\boxed{2(3)}", r"\boxed{3(3)}"),
        ("3", r"\boxed{1 + 2}", r"\boxed{1 2}"),
        (r"5\text{ million}", r"\boxed{5{,}000{,}000}", r"\boxed{5}"),
    ],
)
def test_math_verify(answer, right, wrong):
    assert grades(math_verify, answer, right, wrong) == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{2^{98}}", "2^{-98}", r"\frac{1}{2^{99}}"),
        (r"\frac{1}{2^{98}}", r"\frac{2}{2^{99}}", "0.0"),
        (r"1 - \frac{1}{80!}", r"\frac{80! - 1}{80!}", r"1 - \frac{1}{81!}"),
        (r"\frac{\pi x}{10^{40}}", r"10^{-40} x \pi", r"\frac{\pi x}{10^{41}}"),
        (r"6.6 \times 10^{-34}", r"66 \cdot 10^{-35}", r"6.7 \times 10^{-34}"),
        ("(1, 0.0000002)", r"(1, 2 \cdot 10^{-7})", "(1, 0.0000003)"),
        ("x < 10^{-30}", "10^{-30} > x", "x < 10^{-31}"),
        ("0.1234567", "0.123457", "0.1234568"),
        ("2", "2.0", "2.0000001"),
        ("0", "0.0", "0.0000001"),
        (r"\frac{1}{3}", "0.333333", "0.33"),
        (1 / 3, r"\frac{1}{3}", "0.3333334"),
        ("east", r"\text{East}", "seat"),
        ("no", "No", "on"),
        ("ACB", r"\text{ACB}", "ABC"),
        ("(3, east)", r"(3, \text{east})", "(3, seat)"),
        ("no solution", r"\text{No solution}", "on solution"),
        ("xy", "yx", "xx"),
        ("R - r", "-r + R", "r - R"),
        (r"\text{(C)}", "c", "B"),
        ("2t", r"t \cdot 2", "2"),
        (r"\frac{1}{2} ab", r"\frac{ab}{2}", r"\frac{1}{2}"),
        ("2m", "2 m", "2"),
        (r"\pi r^2 h", r"h \pi r^2", r"\pi r^2"),
        (r"\frac{1}{2} mgh", r"\frac{ghm}{2}", r"\frac{1}{2}"),
        ("t = 5 h", "5", "6"),
        ("3", r"3 \text{ pears}", r"3\mathrm{i}"),
        (r"5 \text{ cm}", "5", r"5 \text{ km}"),
        (r"5 \text{ cm}^2", "5 square centimetres", r"5 \text{ cm}^3"),
        ("9 (pears)", "9", "8"),
        ("18", r"18\ \mathrm{m}/\mathrm{s}", r"18 \text{ squared}"),
        ("10", r"10^\circ\text{C}", "10 sin x"),
        ("2mg", "2gm", "2"),
        (r"36\pi", r"36\pi \text{ square units}", r"36 \text{ square units}"),
        (r"25\pi", r"25\pi\,\text{cm}^2", r"25\,\text{cm}^2"),
        (r"25\pi\text{ cm}^2", r"25\pi", r"25\pi\text{ cm}^3"),
        (r"20\%", r"20\% \text{ profit}", r"21\% \text{ profit}"),
        ("3x", r"3x \text{ dollars}", r"3 \text{ dollars}"),
        ("6 xyz", "6xyz", "6"),
        ("4 abc", "4cab", "4"),
        ("12 men", "12", "13"),
        ("5 mg", "5mg", "5kg"),
        ("5 west", r"5 \text{ km west}", "5 east"),
        (r"n \text{ even}", r"n \text{ is even}", r"n \text{ odd}"),
        ("1,2", "2, 1", "1,1,2"),
        ("2x", "f'(x)=2x", "f'(x)=2"),
        ("3x^2", "y'=3x^2", "y'=3x"),
        ("y'=3x^2", "3x^2", "y=3x^2"),
        ("f'(x)", "f' (x)", "f(x)"),
        ("x^2 + x + 1 = 0", "2x^2 + 2x = -2", "x^2 + x + 2 = 0"),
        (r"x \in [-2, 7]", r"x \in [-2,7]", r"x \in [-2, 7)"),
        ("52_8", "52_{8}", "52_9"),
        ("4:30", "04:30", "2:15"),
        (r"4:30 \text{ p.m.}", "4:30", r"4:30 \text{ a.m.}"),
    ],
)
def test_math_verify_tells_close_answers_apart(answer, right, wrong):
    assert grades(math_verify, answer, rf"\boxed{{{right}}}", rf"\boxed{{{wrong}}}") == [1, 0]


def test_math_verify_gives_0_to_a_response_that_repeats_itself():
    assert grades(math_verify, 7, *(part * 3000 for part in ("word ", "x+", "11", "1,"))) == [0] * 4


@pytest.mark.parametrize("answer", ["$5$ $6$", "$1$ if $n$ is even, else $2$", "all numbers but $0$"])
def test_math_verify_refuses_an_answer_that_is_not_one_formula(answer):
    with pytest.raises(ValueError, match="cannot parse"):
        grades(math_verify, answer, "2")


def test_math_verify_gives_an_error_where_it_has_no_verdict(monkeypatch):
    with pytest.raises(ValueError, match="cannot parse"):
        grades(math_verify, "???", r"\boxed{???}")

    def too_slow(*_):
        raise library.errors.TimeoutException

    monkeypatch.setattr(library.grader, "sympy_expr_eq", too_slow)
    with pytest.raises(ValueError, match="ran out of time"):
        grades(math_verify, 1, "2")


@each_built_in
@pytest.mark.parametrize("answer", [None, "", " ", float("nan"), [], [None], {"tests": [1]}])
def test_a_missing_answer_is_an_error(reward, answer):
    with pytest.raises(ValueError, match="answer"):
        grades(reward, answer, "")


@each_built_in
def test_each_row_takes_its_answer_from_the_first_column_that_has_one(reward):
    rows = {
        "reward_model": [{"ground_truth": "1"}, '{"ground_truth": "2"}', None, "a name"],
        "Answer": [9, 9, "", 4],
        "solution": [9, 9, "#### 3", 9],
    }
    assert reward(["1", "2", "3", "4"], trainer_state=None, **rows) == [1, 1, 1, 1]


@each_built_in
def test_only_what_follows_the_thinking_is_graded(reward):
    right = [
        "<think>15</think>\n12",
        "15</think>12",
        "[THINK]15[/THINK]12",
        "<|channel|>analysis<|message|>15<|end|><|start|>assistant<|channel|>final<|message|>12",
        [{"role": "assistant", "content": "12", "reasoning_content": "15"}, {"role": "tool", "content": "3"}],
        [
            {
                "role": "assistant",
                "content": [{"type": "text", "text": "12"}, {"type": "thinking", "text": "1"}],
            }
        ],
    ]
    wrong = [
        r"<think>\boxed{12}</think> The answer is 15.",
        "<think>maybe 12",
        "<think>12</think>",
        "<think>1</think><think>maybe 12",
        [{"role": "assistant", "content": "12"}, {"role": "assistant", "reasoning_content": "12"}],
    ]
    assert grades(reward, 12, *right, *wrong) == [1] * len(right) + [0] * len(wrong)
    assert reward(["12", "12"], answer=[12, 12], prompts=["Go. <think>\n", "Use <think> tags."]) == [0, 1]


def test_a_tag_that_the_answer_names_is_text():
    reply = {"role": "assistant", "reasoning_content": "15", "content": "With no <think> tag, it is 12"}
    assert grades(last_number, 12, [reply], f"<think>15</think>{reply['content']}") == [1, 1]
    assert last_number([""], parsed_replies=[reply], answer=[12]) == [1]


@pytest.mark.parametrize("parse_replies", [False, True])
async def test_thinking_that_the_template_opened(tmp_path, parse_replies):
    template = "{{ messages[0].content }}<|im_start|>assistant\n<think>\n"
    model = save_scripted(tmp_path, ["maybe 12", "</think>", " It is 12"], template, ["<think>", "</think>"])
    role = Generate(build_engine(WorkerConfig(model=model, device="cpu", cache_gib=0.01)))
    rewards = []
    async with running(role):
        for max_tokens in (1, 9):
            job = make_job([{"role": "user", "content": "?"}], Sampling(max_tokens=max_tokens))
            job.parse_replies = parse_replies
            await role.handle(job, JobContext())
            rewards += last_number(**columns(job, job.samples), answer=[12])
    assert rewards == [0, 1]


@pytest.mark.slow
async def test_run_grades_a_verl_file(tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": "20 + 5?"}],
            "reward_model": {"style": "rule", "ground_truth": ground_truth},
            "extra_info": {"index": index},
            "completions": ["It is 25.", "It is 26."],
        }
        for index, ground_truth in enumerate(["025", "26"])
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    done = await asyncio.to_thread(
        rollstream, "run", tmp_path / "in.parquet", "-o", "-", "--reward=last_number"
    )
    output = map(json.loads, done.stdout.splitlines())
    rewards = {row["id"]: [sample["reward"] for sample in row["samples"]] for row in output}
    assert rewards == {"0": [1, 0], "1": [0, 1]}
