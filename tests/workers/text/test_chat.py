"""Chats through the real templates of the installed `trl`. The oracle is plain transformers."""

import asyncio
import copy
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

from pipeline import InvalidRequest, Pipeline, Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.samples import ChatOptions
from tests.support.serving import serving
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.text import template_process
from workers.text.tokenizer import Tokenizer
from workers.validation import encode_prompt

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [
    {"type": "function", "function": {"name": "half", "description": "Halve.", "parameters": PARAMETERS}}
]


def template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def turn(role, content):
    return {"role": role, "content": content}


def calling(arguments, content=None):
    call = {"id": "call00001", "type": "function", "function": {"name": "half", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call00001", "content": "365"}
    return [turn("user", "Half of 730?"), {**turn("assistant", content), "tool_calls": [call]}, result]


QUESTION = [turn("user", "Name a river.")]
PARTS = [turn("user", [{"type": "text", "text": "Quick!"}, {"type": "text", "text": "Name a river."}])]
ANSWERED = [turn("user", "3 + 4?"), turn("assistant", "It is 7.")]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny())


@pytest.fixture(scope="module")
def render(tokenizer):
    def render(name, messages, add_generation_prompt=True, **options):
        options = ChatOptions(chat_template=template(name), **options)
        return tokenizer.render_chat(messages, options, add_generation_prompt)

    return render


@pytest.fixture(scope="module")
def oracle(tiny):
    plain = AutoTokenizer.from_pretrained(tiny())
    return lambda name, messages, **options: plain.apply_chat_template(
        messages, chat_template=template(name), tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2", "gemma3"])
def test_text_parts_reach_a_template_that_needs_text(render, oracle, name):
    assert render(name, PARTS) == oracle(name, [turn("user", "Quick!\nName a river.")])


@pytest.mark.parametrize("name", ["smolvlm", "llava_next"])
def test_text_reaches_a_template_that_needs_parts(render, oracle, name):
    assert render(name, QUESTION) == oracle(name, [turn("user", [{"type": "text", "text": "Name a river."}])])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe"])
def test_arguments_as_json_text_are_parsed(render, oracle, name):
    messages = calling('{"a": 730}')
    before = copy.deepcopy(messages)
    assert render(name, messages, tools=TOOLS) == oracle(name, calling({"a": 730}, ""), tools=TOOLS)
    assert messages == before


def test_arguments_reach_a_template_that_needs_json_text(render, oracle):
    assert render("deepseekv3", calling({"a": 730})) == oracle("deepseekv3", calling('{"a": 730}', ""))


def test_empty_fields_change_nothing(render, oracle):
    messages = [*QUESTION, {**turn("assistant", "Nile."), "tool_calls": [], "refusal": None}, *QUESTION]
    expected = oracle("llama3_1", [*QUESTION, turn("assistant", "Nile."), *QUESTION])
    assert render("llama3_1", messages, tools=[]) == expected


def test_a_result_that_is_an_object_becomes_json(render):
    assert '{"ok": true}' in render("qwen3", [*calling("")[:2], turn("tool", {"ok": True})])


def test_other_roles_are_shown_where_the_template_can(render, oracle):
    assert "human\nHello" in render("smollm2", [turn("human", "Hello")])
    as_system = oracle("qwen3", [turn("system", "Be brief."), *QUESTION])
    assert render("qwen3", [turn("developer", "Be brief."), *QUESTION]) == as_system


def test_variables_reach_the_template(render, oracle):
    text = render("qwen3", QUESTION, chat_template_kwargs={"enable_thinking": False})
    assert text == oracle("qwen3", QUESTION, enable_thinking=False) != oracle("qwen3", QUESTION)


def test_a_final_message_is_continued_only_if_asked(render):
    assert render("qwen2_5", ANSWERED, continue_final_message=True).endswith("assistant\nIt is 7.")
    assert render("qwen2_5", ANSWERED).endswith("It is 7.<|im_end|>\n<|im_start|>assistant\n")
    assert render("qwen2_5", ANSWERED, False, continue_final_message=True).endswith("It is 7.<|im_end|>\n")


def test_past_thinking_may_be_dropped(render):
    assert "hmm" not in render("qwen3", [*QUESTION, turn("assistant", "<think>hmm</think>Nile."), *QUESTION])


@pytest.mark.parametrize(
    ("name", "messages", "options", "error"),
    [
        ("qwen3", [*QUESTION, turn("human", "river")], {}, r"messages\[1\], whose role is 'human'"),
        ("qwen3", [turn("user", [{"type": "image_url"}])], {}, r"messages\[0\]: .* 'image_url'"),
        ("qwen3", [turn("user", {"type": "image", "url": "a.png"})], {}, "the type 'image'"),
        ("qwen3", [turn("user", [{"type": "text", "text": "See", "image": "a.png"}])], {}, "field 'image'"),
        ("qwen3", [{**QUESTION[0], "images": ["a.png"]}], {}, r"messages\[0\]: the field 'images'"),
        ("qwen3", [turn("user", [{"type": "text"}])], {}, "each part of content"),
        ("qwen3", calling('{"a": '), {}, r"messages\[1\]: the arguments of 'half' are not valid JSON"),
        ("qwen3", calling("[1]"), {}, "not a JSON object"),
        ("qwen3", calling('{"a": "\\ud800"}'), {}, "surrogates"),
        ("qwen3", calling("")[:2], {"continue_final_message": True}, "has tool_calls"),
        ("qwen3", QUESTION, {"tools": [{"type": "web_search"}]}, "a function with a name"),
        ("smollm2", QUESTION, {"tools": TOOLS}, "leave out tools, such as 'half'"),
        ("smollm2", calling(""), {}, r"leave out the tool_calls of messages\[1\]"),
        (
            "qwen2_5",
            QUESTION,
            {"chat_template_kwargs": {"enable_thinking": False}},
            "reads 'enable_thinking'",
        ),
        ("qwen3", QUESTION, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set 'chat_template'"),
        ("qwen3", QUESTION, {"chat_template_kwargs": {"tools": TOOLS}}, "cannot set 'tools'"),
        ("gemma", [turn("system", "Be brief."), *QUESTION], {}, "failed: System role not supported"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(render, name, messages, options, error):
    with pytest.raises(InvalidRequest, match=error):
        render(name, messages, **options)


def test_a_role_that_would_pass_for_another_is_refused(tokenizer):
    two_roles = "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequest, match="the role 'human'"):
        tokenizer.render_chat([turn("human", "Hello")], ChatOptions(chat_template=two_roles))


def test_a_broken_template_is_the_jobs_fault(tokenizer):
    with pytest.raises(InvalidRequest, match="the given chat template failed"):
        tokenizer.render_chat(QUESTION, ChatOptions(chat_template="{% for m in messages %}"))


async def test_a_jobs_options_reach_the_template_or_are_refused(tokenizer, oracle):
    job = make_job(QUESTION, tools=TOOLS, chat_template=template("qwen3"))
    await encode_prompt(tokenizer, job)
    assert job.prompt_ids == tokenizer.encode(oracle("qwen3", QUESTION, tools=TOOLS))
    with pytest.raises(InvalidRequest, match="tools needs chat messages"):
        await encode_prompt(tokenizer, make_job("Name a river.", tools=TOOLS))


@pytest.mark.slow
def test_every_real_template_gives_what_it_gives_in_transformers(tokenizer, oracle, tiny):
    variables = AutoTokenizer.from_pretrained(tiny()).special_tokens_map
    thought = {**turn("assistant", "Nile."), "reasoning_content": "Hmm."}
    chats = [([*QUESTION, thought, *QUESTION], None), (calling({"a": 10**30}, "Wait."), TOOLS)]
    compared = 0
    for path in (Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"):
        for messages, tools in chats:
            try:
                expected = oracle(path.stem, messages, tools=tools)
            except Exception:
                continue
            keywords = {"tools": tools, "add_generation_prompt": True, **variables}
            assert template_process.run_template(path.read_text(), messages, **keywords) == expected
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("code", ["messages.append(1)", "messages[0].pop('role')", "messages[0].__class__()"])
def test_a_template_stays_in_the_sandbox(tokenizer, code):
    with pytest.raises(InvalidRequest, match="unsafe"):
        tokenizer.render_chat(QUESTION, ChatOptions(chat_template="{{ " + code + " }}"))


ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "error"),
    [
        (ENDLESS, "did not end within"),
        ("{{ 9 ** (9 ** 9) > 1 }}", "did not end within"),
        ("{% if messages[0].content == 'Name a river.' %}" + ENDLESS + "{% endif %}", "did not end within"),
        ("{{ messages[0].role * 10 ** 10 }}", "more than 2 GiB"),
        ("{{ messages[0].role * 10 ** 7 }}", "far more than the chat has"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_passes_a_limit_is_the_jobs_fault(tokenizer, render, monkeypatch, text, error):
    monkeypatch.setattr(template_process, "_CPU_SECONDS", 1.0)
    with pytest.raises(InvalidRequest, match=error):
        tokenizer.render_chat(QUESTION, ChatOptions(chat_template="{{ messages[0].content }}" + text))
    assert "Name a river." in render("qwen3", QUESTION)


@pytest.mark.slow
@pytest.mark.parametrize("role", [Generate, Reference])
async def test_a_worker_fails_the_jobs_of_an_endless_template_and_goes_on(
    tokenizer, url, run, monkeypatch, role
):
    monkeypatch.setattr(template_process, "_CPU_SECONDS", 2.0)
    engine = StubEngine()
    engine.tokenizer = tokenizer
    given = {"completions": ["Nile."]} if role is Reference else {"sampling": Sampling(max_tokens=2)}
    async with serving(url, run, role(engine), lease=1.0), Pipeline(url, run) as pipe:
        templates = [ENDLESS + role.__name__] * 100 + [template("qwen3")]
        jobs = [pipe.generate(QUESTION, chat_template=text, timeout=100, **given) for text in templates]
        *failures, good = await asyncio.gather(*jobs, return_exceptions=True)
    assert {type(failure) for failure in failures} == {InvalidRequest}
    assert "did not end" in str(failures[0])
    assert good.samples[0].token_ids


@pytest.mark.slow
def test_a_template_process_that_was_killed_is_replaced(render):
    text = render("qwen3", QUESTION)
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    victims = [child for child in children if template_process.__name__ in child.cmdline()]
    assert victims
    for victim in victims:
        victim.kill()
        victim.wait()
    assert render("qwen3", QUESTION) == text
