"""The images of outputs and of a training folder's steps."""

import gzip
import json
import subprocess

import pyarrow.parquet as pq
import pytest

from pipeline import Failure, PipelineError, Sampling
from pipeline.client.jobs import make_job
from pipeline.inputs.prompts import ChatFormat, Rows
from pipeline.launch.rollout import open_output, output_images, output_row
from pipeline.outputs import steps
from pipeline.outputs.reading import Rollouts
from pipeline.protocol.images import image_hash
from tests.support.outputs import episode, write
from tests.support.processes import ROLLSTREAM
from tests.support.viewer import plain_image, with_images

RED, GREEN, BLUE = map(plain_image, ["red", "green", "blue"])
GROUPS = [with_images("a", RED, GREEN), with_images("b", RED, BLUE)]
FOLDER = "rollstream-images"


def rows_of(path):
    return Rows(str(path), Sampling(), None, ChatFormat(), None)


def rollouts(path):
    return list(Rollouts(rows_of(path), {}, needs_temperature=False))


def stored(directory):
    return sorted(path.read_bytes() for path in (directory / FOLDER).iterdir())


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_output_has_each_image_once_and_gives_it_back(tmp_path, name):
    groups = [*GROUPS, episode().model_copy(update={"meta": {}})]
    path = write(tmp_path / name, groups)
    assert stored(tmp_path) == sorted([RED, GREEN, BLUE])
    assert [row.outcome for row in rollouts(path)] == groups
    job = make_job(**next(iter(rows_of(path))).job)
    assert job.prompt_columns() == GROUPS[0].prompt_columns()
    assert list(job.image_files.values()) == [RED]


def test_an_output_without_images_has_no_trace_of_them(tmp_path):
    schema = str(pq.read_schema(write(tmp_path / "out.parquet", [episode()])))
    for text in schema, write(tmp_path / "out.jsonl", [episode()]).read_text():
        assert "image" not in text
        assert "processor" not in text
    assert not (tmp_path / FOLDER).exists()


def test_an_error_row_keeps_the_images_of_its_prompt(tmp_path):
    row = next(iter(rows_of(write(tmp_path / "old/out.jsonl", GROUPS))))
    failure = Failure("a", "prompt_too_long", "no", {})
    with open_output(tmp_path / "new.jsonl", {}, retry_failed=False) as output:
        output.write(output_row(row, failure), output_images(row, failure))
    [again] = rows_of(tmp_path / "new.jsonl")
    assert list(make_job(**again.job).image_files.values()) == [RED]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_environments_first_picture_is_no_part_of_the_prompt(tmp_path, name):
    reset = {"image_hashes": [image_hash(GREEN)]}  # in the ids that the episodes share
    chat = GROUPS[0].model_copy(update=reset)
    text = chat.model_copy(
        update={"id": "text", "prompt": "Play.", "image_files": {image_hash(GREEN): GREEN}}
    )
    old = write(tmp_path / "old" / name, [chat, text])
    assert [row.outcome for row in rollouts(old)] == [chat, text]
    with open_output(tmp_path / name, {}, retry_failed=False) as output:
        for row in rollouts(old):
            failure = Failure(row.id, "worker_error", "no", {})
            output.write(output_row(row, failure), output_images(row, failure))
        output.finish()
    for path in old, tmp_path / name:
        assert [list(make_job(**row.job).image_files.values()) for row in rows_of(path)] == [[RED], []]


def test_a_lost_or_changed_image_fails_only_its_row(tmp_path):
    packed = tmp_path / "renamed.jsonl.gz"
    packed.write_bytes(gzip.compress(write(tmp_path / "out.jsonl", GROUPS).read_bytes()))
    blue = tmp_path / FOLDER / image_hash(BLUE)
    blue.write_bytes(BLUE[:-1])
    assert rollouts(packed)[1].message == f"line 2: the image {blue} is damaged or was changed"
    write(tmp_path / "other.jsonl", GROUPS)
    assert [row.outcome for row in rollouts(packed)] == GROUPS
    blue.unlink()
    whole, lost = rollouts(packed)
    assert whole.outcome == GROUPS[0]
    assert lost.message.startswith(f"line 2: cannot read the image {blue}: No such file")


def test_no_row_is_written_without_its_images(tmp_path):
    (tmp_path / FOLDER).touch()
    with pytest.raises(PipelineError, match=f"cannot write .*{FOLDER}"):
        write(tmp_path / "out.jsonl", GROUPS)
    assert (tmp_path / "out.jsonl").read_bytes() == b""


def test_steps_share_images_which_go_with_their_last_step(tmp_path):
    folder = tmp_path / steps.ROLLOUTS
    for step, group in enumerate(GROUPS, 1):
        steps.RolloutWriter(tmp_path).write(step, [group])
    assert stored(folder) == sorted([RED, GREEN, BLUE])
    steps.discard(tmp_path, after=1)
    assert stored(folder) == sorted([RED, GREEN])
    assert rollouts(folder / "step-1.jsonl")[0].outcome == GROUPS[0]

    (folder / "step-1.jsonl").unlink()  # as a user makes room
    steps.RolloutWriter(tmp_path).write(2, GROUPS[1:])
    assert stored(folder) == sorted([RED, BLUE])


@pytest.mark.slow
def test_grading_again_carries_the_images_through_standard_input_and_output(tmp_path):
    old, new = write(tmp_path / "old/out.jsonl", GROUPS), tmp_path / "new"
    new.mkdir()
    command = [ROLLSTREAM, "run", "-", "-o", "-", "--reward=tests.support.rewards:red_in_one_sample"]
    with old.open("rb") as rows, (new / "out.jsonl").open("wb") as graded:
        subprocess.run(command, stdin=rows, stdout=graded, check=True, timeout=60)
    rows = map(json.loads, (new / "out.jsonl").read_text().splitlines())
    assert [[sample["reward"] for sample in row["samples"]] for row in rows] == [[255, 255]] * 2
    assert stored(new) == sorted([RED, GREEN, BLUE])
    assert {row.outcome.image_positions[0] for row in rollouts(new / "out.jsonl")} == {(1, 2501)}
