"""Outputs that are opened to run their error rows again."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline import Failure, Group, InvalidRequest, PipelineError, Sample
from pipeline.launch.rollout import open_output
from pipeline.outputs import parquet
from pipeline.outputs.jsonl import write_settings
from tests.support.outputs import FIXTURES

IDS = ["a", "b", "c", "d", "e\ud800"]


class Killed(BaseException):
    pass


@pytest.fixture(params=["out.jsonl", "out.parquet"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 200)
    return tmp_path / request.param


def roll_out(path, *, token, failing=(), retry_failed=False, finish=True, meta=lambda id: {"of": id}):
    """Write the missing rows as `run` does, each with the one token `token`. Returns the ids that ran."""
    with open_output(path, {}, retry_failed=retry_failed) as output:
        missing = [id for id in IDS if id not in output.done] if len(output.done) < len(IDS) else []
        for id in missing:
            if id in failing or not id.isascii():
                output.write(Failure(id, "worker_error", f"attempt {token}", {}).row())
            else:
                samples = [Sample(token_ids=[token], logprobs=[-0.1], kept_kv=True)]
                output.write(Group(id=id, prompt_ids=[1], meta=meta(id), samples=samples).row())
        if finish:
            output.finish()
            assert output.failed == sum(bool(row.get("error")) for row in read(path))
    return missing


def read(path):
    if path.suffix == ".parquet":
        rows = pq.read_table(path).to_pylist()
    else:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return sorted(rows, key=lambda row: row["id"])


def outcomes(path):
    """Each row's token, or else its error's message, in the order of `IDS`."""
    return [
        (row.get("error") or {}).get("message") or row["samples"][0]["token_ids"][0] for row in read(path)
    ]


def test_only_the_error_rows_run_again(path):
    roll_out(path, token=1, failing="bd")
    first = read(path)
    assert roll_out(path, token=2) == []
    assert roll_out(path, token=3, failing="d", retry_failed=True) == ["b", "d", IDS[-1]]
    assert outcomes(path) == [1, 3, 1, "attempt 3", "attempt 3"]
    assert (read(path)[0], read(path)[2]) == (first[0], first[2])
    assert first[0]["samples"][0]["kept_kv"]
    assert [file.name for file in path.parent.glob("[!.]*")] == [path.name]


def test_a_copy_resumes_only_with_its_settings_file(path):
    def resume(model):
        with open_output(copy, {"model": model}, retry_failed=False) as output:
            return output.done

    with open_output(path, {"model": "a"}, retry_failed=False) as output:
        output.write(Group(id="1", prompt_ids=[1], samples=[Sample(token_ids=[7])]).row())
        output.finish()
    [settings] = path.parent.glob(".*.rollstream")
    (folder := path.parent / "elsewhere").mkdir()
    copy = Path(shutil.copy(path, folder))
    with pytest.raises(InvalidRequest, match=f"exists without {settings.name}"):
        resume("b")
    assert (list(folder.iterdir()), copy.read_bytes()) == ([copy], path.read_bytes())
    for content in (settings.read_bytes(), b""):  # an empty one takes the next command's settings
        (folder / settings.name).write_bytes(content)
        assert resume("a") == {"1"}
        with pytest.raises(InvalidRequest, match="another model"):
            resume("b")


def test_an_unfinished_run_can_be_retried(path):
    roll_out(path, token=1, failing="abcd", finish=False)
    roll_out(path, token=2, retry_failed=True)
    assert outcomes(path) == [2, 2, 2, 2, "attempt 2"]


@pytest.mark.parametrize("retry_again", [False, True])
def test_a_retry_that_is_killed_keeps_its_new_rows(path, retry_again):
    roll_out(path, token=1, failing="bd")
    roll_out(path, token=2, failing="d", retry_failed=True, finish=False)
    roll_out(path, token=3, retry_failed=retry_again)
    assert outcomes(path)[:4] == [1, 2, 1, 3 if retry_again else "attempt 2"]
    assert len(read(path)) == len(IDS)


@pytest.mark.parametrize("renamed", [False, True])
def test_a_kill_around_the_rename_loses_no_result(path, monkeypatch, renamed):
    def replace(source, target):
        if renamed:
            os.rename(source, target)  # noqa: PTH104
        raise Killed

    roll_out(path, token=1, failing="bd")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", replace)
        roll_out(path, token=2, retry_failed=True)
    assert outcomes(path).count(1) == 2

    roll_out(path, token=3, retry_failed=True)
    retried = 2 if path.suffix == ".parquet" else 3  # Parquet renames after its rows have run, JSONL before
    assert outcomes(path) == [1, retried, 1, retried, "attempt 3"]
    assert not list(path.parent.glob("*.new"))


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "out.jsonl"
    roll_out(path, token=1, failing="b")
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(PipelineError, match="No space left"):
        roll_out(path, token=2, retry_failed=True)
    assert (path.read_bytes(), list(tmp_path.glob("*.new"))) == (before, [])


def test_the_rewritten_file_keeps_its_lock_its_mode_and_its_link(tmp_path):
    path, target = tmp_path / "out.jsonl", tmp_path / "elsewhere"
    path.symlink_to(target)
    roll_out(path, token=1, failing="b")
    target.chmod(0o600)
    with open_output(path, {}, retry_failed=True), pytest.raises(InvalidRequest, match="another run"):
        roll_out(path, token=2)
    assert (path.is_symlink(), target.stat().st_mode & 0o777, outcomes(target)) == (True, 0o600, [1, 1, 1])


def test_a_run_that_opened_the_file_before_it_was_replaced_is_refused(tmp_path, monkeypatch):
    def lock_after_another_run(*arguments):
        monkeypatch.undo()
        roll_out(path, token=2, retry_failed=True)
        fcntl.flock(*arguments)

    path = tmp_path / "out.jsonl"
    roll_out(path, token=1, failing="b")
    monkeypatch.setattr(fcntl, "flock", lock_after_another_run)
    with pytest.raises(InvalidRequest, match="another run"):
        roll_out(path, token=3)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param(
            [1, "x", 3, 4], ['{"v": 1}', '{"v": "x"}', '{"v": 3}', '{"v": 4}'], id="a struct at first"
        ),
        pytest.param([1, 2, "x", 4], ['{"v": 1}', '{"v": 2}', '{"v": "x"}', '{"v": 4}'], id="text at first"),
        pytest.param([1, 2.5, 3, 4], [{"v": 1}, {"v": 2.5}, {"v": 3}, {"v": 4}], id="a wider struct"),
    ],
)
def test_the_meta_column_fits_the_old_rows_and_the_new(tmp_path, values, expected):
    def meta(id):
        return {"v": values[IDS.index(id)]}

    path = tmp_path / "out.parquet"
    roll_out(path, token=1, failing="b", meta=meta)
    roll_out(path, token=2, retry_failed=True, meta=meta)
    assert [row["meta"] for row in read(path)[:4]] == expected


def test_a_parquet_output_of_the_first_release_is_retried(tmp_path):
    path = Path(shutil.copy(FIXTURES / "output-1.parquet", tmp_path))
    write_settings(tmp_path / ".output-1.parquet.partial.rollstream", {})
    before = read(path)
    with open_output(path, {}, retry_failed=True) as output:
        assert output.done == {"0", "2"}
        output.write(Group(id="1", prompt_ids=[1], samples=[Sample(token_ids=[7])]).row())
        output.finish()
    assert outcomes(path)[1] == 7
    added = dict.fromkeys(
        [
            "kept_kv",
            "starts_in_thinking",
            "loss_mask",
            "messages",
            "reply",
            "branches",
            "rewards",
            "scores",
            "error",
        ]
    )
    for old, new in zip(before[::2], read(path)[::2], strict=True):
        assert new == {**dict.fromkeys(new), **old, "samples": [{**old["samples"][0], **added}]}
