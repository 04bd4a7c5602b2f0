"""What reward functions get of a group's images."""

import base64
import json

import pytest

from pipeline.client.jobs import make_job
from pipeline.protocol.images import decode_image
from pipeline.serving.role import JobContext
from tests.support.serving import rewarder, running
from tests.support.viewer import plain_image, with_images
from workers.rewards.function import RewardFunction, columns
from workers.rewards.grades import CallLog
from workers.rewards.images import Arguments
from workers.usercode import Link

MODULE = "tests.support.rewards"
ASKED, SHOWN = plain_image((200, 0, 0)), plain_image((30, 0, 0), format="TIFF")


async def rewarded(rewards, *jobs):
    async with running(rewarder(rewards, processes=1)) as role:
        return [(await role.handle(job, JobContext())).samples for job in jobs]


async def test_each_sample_has_its_own_pictures_and_a_row_may_have_none():
    jobs = with_images("a", ASKED, SHOWN), make_job("q", completions=["a"])
    (looked, guessed), [text] = await rewarded(f"{MODULE}:red_in_images", *jobs)
    assert looked.rewards == {"score": 200, "0": 200, "1": 30}
    assert guessed.rewards == {"score": 200, "0": 200}
    assert text.rewards == {"score": -1}


def test_a_parameter_keeps_its_default_in_a_row_without_images():
    job = make_job("q", completions=["a"])
    function = RewardFunction(f"{MODULE}:names_its_container", 1)
    assert function.start(columns(job, job.samples), CallLog()) == [len("python:3.12")]


@pytest.mark.slow
async def test_chats_have_data_urls_that_a_judge_reads(tmp_path):
    job = with_images("a", ASKED, SHOWN)
    job.meta = {"path": str(tmp_path / "chats.json"), "answer": "Red."}
    [samples] = await rewarded([f"{MODULE}:saves_chats", "exact_match"], job)
    assert [one.rewards for one in samples] == [{"saves_chats": n, "exact_match": 1} for n in (2, 1)]
    prompt, completion = json.loads((tmp_path / "chats.json").read_text())
    for part, file in (prompt[0]["content"][0], ASKED), (completion[1]["content"][1], SHOWN):
        head, _, data = part["image_url"]["url"].partition(",")
        assert (part["type"], head) == ("image_url", "data:image/png;base64")
        assert decode_image(base64.b64decode(data)).tobytes() == decode_image(file).tobytes()


@pytest.mark.slow
async def test_calls_on_single_samples_send_a_file_once(monkeypatch):
    sent = []
    send = Link.send_async
    monkeypatch.setattr(Link, "send_async", lambda link, packed: sent.append(packed) or send(link, packed))
    [samples] = await rewarded(f"{MODULE}:red_in_one_sample", with_images("a", ASKED, SHOWN))
    assert [sample.reward for sample in samples] == [230, 200]
    assert [b"".join(sent).count(file) for file in (ASKED, SHOWN)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "files"),
    [("last_number", []), (f"{MODULE}:compute_score_async", []), (f"{MODULE}:constant", [SHOWN])],
)
def test_a_function_is_sent_only_the_files_that_it_takes(name, files):
    job = with_images("a", ASKED, SHOWN)
    taken = RewardFunction(name, 1).traits.image_columns
    assert list(Arguments.of(job, job.samples, columns(job, job.samples), taken).files.values()) == files
