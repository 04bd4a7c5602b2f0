"""`rollstream report`, against figures that are worked out the slow way."""

import itertools
import json
import statistics
import tracemalloc

import pytest
from typer.testing import CliRunner

from pipeline import Failure, Group, InvalidRequest, Sample
from pipeline.cli.main import app
from pipeline.launch.rollout import open_output
from pipeline.outputs.reading import read_outcomes
from pipeline.stats.summary import Passes
from tests.support.outputs import FIXTURES, group, write


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    return [json.loads(line) for line in report(*arguments, "--json").stdout.splitlines()]


def by_enumeration(rewards, k):
    return statistics.fmean(any(chosen) for chosen in itertools.combinations(rewards, k))


def stderr(values):
    return statistics.stdev(values) / len(values) ** 0.5


REWARDS = {"a": [1, 0, 0, 0], "b": [0, 0, 0, 0], "c": [1, 1, 0, 1], "d": [0, 1, 0, 0]}


@pytest.fixture
def out(tmp_path):
    return write(tmp_path / "out.jsonl", itertools.starmap(group, REWARDS.items()))


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.txt"])
def test_the_figures(tmp_path, name):
    [found] = figures(write(tmp_path / name, itertools.starmap(group, REWARDS.items())))
    assert (found["rows"], found["failed"], found["mean_reward"], found["truncated"]) == (4, 0, 5 / 16, 0.25)
    assert list(found["pass_at"]) == ["1", "2", "4"]
    for k in found["pass_at"]:
        exact = [by_enumeration(rewards, int(k)) for rewards in REWARDS.values()]
        assert found["pass_at"][k] == pytest.approx(statistics.fmean(exact))
        assert found["pass_at_stderr"][k] == pytest.approx(stderr(exact))
    assert found["length"] == {"mean": 2.5, "median": 2, "p95": 4, "max": 4}
    assert found["versions"] == {"2": 24, "3": 16}


def test_pass_at_k_holds_at_the_largest_group():
    assert Passes(1024, passed=1).at(512) == 0.5


def test_a_failed_row_or_sample_is_no_pass(tmp_path):
    lost = Group(id="e", prompt="e", samples=[Sample(error={"code": "timeout", "message": ""})])
    outcomes = [group("a", [1, "raised"]), group("b", [1, 0]), Failure("c", "too_large", "", {}), lost]
    path = write(tmp_path / "out.jsonl", outcomes)
    [found] = figures(path)
    assert (found["pass_at"], found["pass_at_prompts"]) == (
        pytest.approx({"1": 1 / 4, "2": 2 / 3}),
        {"1": 4, "2": 3},
    )
    assert found["failed_by_code"] == {"too_large": 1, "timeout": 1}
    assert [found[name] for name in ("failed", "reward_errors", "failed_episodes", "ungraded")] == [
        2,
        1,
        1,
        2,
    ]
    assert "count as no pass" in report(path).stderr


def test_a_sample_that_broke_its_grader_is_no_pass_whatever_its_reward(tmp_path):
    samples = [Sample(reward=1, reward_error="it hung"), Sample(), Sample(reward=1), Sample(reward=1)]
    outcomes = [Group(id="a", prompt="a", samples=samples), Failure("b", "stale", "", {})]
    assert figures(write(tmp_path / "out.jsonl", outcomes), "-k", 1)[0]["pass_at"] == {"1": 0.5}


@pytest.mark.parametrize(("other", "flags"), [(0, []), ({"tidy": 0}, ["--pass-reward=right"])])
def test_rows_that_other_rewards_graded_are_not_in_a_parts_figure(tmp_path, other, flags):
    def output(name, right):
        return write(tmp_path / name, [group("a", [{"right": right}]), group("b", [other])])

    before, after = output("before.jsonl", 0), output("after.jsonl", 1)
    _, found = figures(before, after, *flags)
    assert (found["pass_mark"], found["pass_at"]) == ("right >= 1", {"1": 1})
    assert found["difference"]["pass_at"] == {"1": {"mean": 1, "stderr": None, "prompts": 1}}
    assert "1.000 (1 of 2 prompts)" in report(after, *flags).stdout


def test_a_sum_of_parts_is_no_pass_mark(tmp_path):
    path = write(tmp_path / "out.jsonl", [group("a", [{"right": 0, "tidy": 1}, {"right": 1, "tidy": 1}])])
    [found] = figures(path)
    assert (found["pass_at"], found["rewards"]) == ({}, {"right": 0.5, "tidy": 1})
    assert "--pass-reward" in report(path).stderr
    [found] = figures(path, "--pass-reward=right", "-k", 1)
    assert (found["pass_at"], found["pass_mark"]) == ({"1": 0.5}, "right >= 1")
    assert figures(path, "--pass-threshold=1")[0]["pass_at"]["1"] == 1
    with pytest.raises(InvalidRequest, match="found: right, tidy"):
        report(path, "--pass-reward=wrong")


def test_a_file_without_the_named_part_says_so(out, tmp_path):
    named = write(tmp_path / "named.jsonl", [group("a", [{"right": 1}])])
    [note] = report(out, named, "--pass-reward=right").stderr.splitlines()
    assert note == f"{out}: no pass@k, as no sample's reward has a part named 'right'"


def test_the_weight_of_an_only_part_does_not_decide_a_pass(tmp_path):
    halved = Group(id="a", prompt="a", samples=[Sample(reward=0.5, rewards={"right": 1})])
    assert figures(write(tmp_path / "out.jsonl", [halved]))[0]["pass_at"] == {"1": 1}


def test_the_difference_is_paired_by_id(out, tmp_path):
    other = [group("c", [1, 1]), group("z", [0, 0]), group("a", [1, 0]), group("b", [0, 0], prompt="changed")]
    path = write(tmp_path / "other.parquet", other)
    first, second = figures(out, path)
    assert "difference" not in first
    difference = second["difference"]
    assert (difference["shared_ids"], difference["other_prompts"], list(difference["pass_at"])) == (
        3,
        1,
        ["1", "2"],
    )
    expected = {"mean": 0.5 / 3, "stderr": stderr([0.25, 0.25, 0]), "prompts": 3}
    assert difference["pass_at"]["1"] == pytest.approx(expected)
    assert difference["mean_reward"] == pytest.approx(expected)
    printed = report(out, path)
    assert "+0.167 ± 0.083" in printed.stdout
    assert "1 of the shared ids have another prompt" in printed.stderr


def test_an_id_that_failed_in_one_file_counts_against_it(out, tmp_path):
    outcomes = [group("a", REWARDS["a"]), Failure("c", "reward_failed", "", {})]
    difference = figures(out, write(tmp_path / "failed.jsonl", outcomes))[1]["difference"]
    assert (difference["pass_at"]["1"]["mean"], difference["mean_reward"]["prompts"]) == (-0.75 / 2, 1)


@pytest.mark.expect_log("is cut short", "is not finished")
def test_a_file_that_is_still_being_written(tmp_path, caplog):
    path, partial = tmp_path / "out.parquet", tmp_path / "out.parquet.partial"
    with open_output(path, {}, retry_failed=False) as output:
        output.write(group("a", [1]).row())
        line = json.dumps(group("b", [0]).row()) + "\n"
        with partial.open("a") as file:
            file.write(line[:20])
        assert [outcome.id for outcome in read_outcomes(str(path))] == ["a"]
    assert "line 2 is cut short" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"prompt": "a"}', "line 1: it is not an output row"),
        ("a.jsonl", b'{"id": "a", "prom\n{}\n', "line 1: not JSON"),
        ("a.txt", b"Dear diary", "line 1: it is not an output row"),
        ("a.csv", b"id,score\n1,2\n", "not an output"),
        ("a.parquet", (FIXTURES / "output-1.parquet").read_bytes()[:-40], "cannot read"),
        ("missing", None, "no such file"),
    ],
    ids=range(6),
)
def test_a_foreign_or_damaged_file_is_refused(tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=words):
        report(tmp_path / name)


def test_outputs_of_the_first_release():
    found = figures(FIXTURES / "output-1.jsonl", FIXTURES / "output-1.parquet")
    assert [(one["rows"], one["failed"], one["truncated"], one["mean_reward"]) for one in found] == [
        (1, 0, 1, None),
        (3, 1, 1, None),
    ]


def test_names_stay_text(tmp_path):
    printed = report(write(tmp_path / "out.jsonl", [group("a", [{"[red]\x1b[2J\npass@1": 1}])]))
    assert "[red]\\x1b[2J\\npass@1 >= 1" in printed.stdout
    assert "\x1b" not in printed.output


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(rows):
        path = write(tmp_path / f"{rows}.jsonl", (group(str(id), [id % 2], "p" * 200) for id in range(rows)))
        tracemalloc.start()
        assert figures(path)[0]["rows"] == rows
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    small = peak(300)
    # The command's own start varies by almost as much. Growth would show every time.
    assert any(peak(3000) < small + 100_000 for _ in range(3))


def test_by_splits_the_rows_by_a_column_and_compares_like_with_like(tmp_path):
    def output(name, rewards):
        metas = {"a": {"level": 10}, "b": {"level": 2}, "c": {"level": 10}, "d": {}}
        groups = (group(id, rewards[id]).model_copy(update={"meta": metas[id]}) for id in rewards)
        return write(tmp_path / name, groups)

    before, after = output("a.jsonl", REWARDS), output("b.jsonl", {"a": [1] * 4, "b": [0] * 4, "c": [1] * 4})
    found = [(one["value"], one["rows"], one["mean_reward"]) for one in figures(before, "--by=level")]
    assert found == [("2", 1, 0), ("10", 2, 0.5), (None, 1, 0.25)]
    assert report(before, "--by=level").stdout.split()[:4] == ["level", "2", "10", "(none)"]
    gains = [one["difference"]["mean_reward"] for one in figures(before, after, "--by=level")[1::2]]
    assert [gain and gain["mean"] for gain in gains] == [0, 0.5, None]
    assert report(before, after, "--by=level").stdout.count("minus the first") == 2
    with pytest.raises(InvalidRequest, match="has no column 'task'; found: level"):
        report(before, "--by=task")
