"""An outage of a service, or a sick host, costs a reward or an agent time and no sample."""

import asyncio
import errno
import http.client
import socket
import time
import urllib.error
from functools import partial

import aiohttp
import httpx
import openai
import pytest
import requests

from pipeline import InvalidRequest, Pipeline, Sampling, Unavailable
from pipeline.config import WorkerConfig
from pipeline.protocol import limits
from pipeline.protocol.errors import ModelRefused, is_outage
from pipeline.serving.worker import Worker
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.service import Service
from tests.support.serving import joined, rewarder, serving, state, stubs
from workers.roles.episode import Episodes

pytestmark = pytest.mark.expect_log("waiting for a service", "this worker is set aside")

MODULE = "tests.support.service"
AGENT = "tests.support.agents:by_name"
REQUEST = httpx.Request("GET", "http://127.0.0.1")


def episodes(agent=AGENT, **options):
    return partial(Episodes, config=WorkerConfig(agent=agent, max_episodes=8, **options))


def grade(pipe, count, completions=("a", "bb"), **meta):
    keywords = {"completions": list(completions), "meta": meta, "stages": ["reward"], "timeout": 200}
    return asyncio.gather(*(pipe.generate("q", **keywords) for _ in range(count)))


def play(pipe, count, **meta):
    keywords = {"meta": meta, "stages": ["episode"], "timeout": 200}
    return asyncio.gather(
        *(pipe.generate("q", Sampling(n=2, max_tokens=4), **keywords) for _ in range(count))
    )


def rewards(groups):
    return {tuple(sample.reward for sample in group.samples) for group in groups}


async def shown(url, run, words):
    async def problems():
        return [one for one in (await state(url, run))["workers"] if words in one.get("problem", "")]

    return await until(problems, 60)


def status_error(status):
    return httpx.HTTPStatusError("", request=REQUEST, response=httpx.Response(status))


def caused_by(cause):
    error = RuntimeError("the judge failed")
    error.__cause__ = cause
    return error


def test_outages_are_told_from_bugs():
    outages = [
        *(Unavailable("away"), ConnectionRefusedError(), urllib.error.URLError(ConnectionResetError())),
        *(httpx.ConnectError(""), httpx.ReadTimeout(""), requests.ConnectionError(), requests.ReadTimeout()),
        *(aiohttp.ServerDisconnectedError(), aiohttp.ClientResponseError(None, (), status=503)),
        *(openai.APITimeoutError(REQUEST), status_error(429), status_error(502)),
        *(caused_by(ConnectionError()), ExceptionGroup("", [KeyError(), ConnectionError()])),
    ]
    bugs = [KeyError("KEY"), FileNotFoundError(), TimeoutError(), status_error(401), caused_by(KeyError())]
    bugs.append(BrokenPipeError())
    outages.append(urllib.error.URLError(OSError(errno.EHOSTUNREACH, "")))
    assert [error for error in outages + bugs if is_outage(error)] == outages


def test_a_service_that_stays_silent_is_away():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        connection = http.client.HTTPConnection(*silent.getsockname(), timeout=0.05)
        connection.request("GET", "/")
        with pytest.raises(TimeoutError) as raised:
            connection.getresponse()
        connection.close()
    assert is_outage(raised.value)


@pytest.mark.slow
async def test_a_lone_job_waits_for_the_whole_deadline(any_url, run):
    role = rewarder(f"{MODULE}:judge", processes=1)
    async with (
        Service() as judge,
        Pipeline(any_url, run) as pipe,
        serving(any_url, run, role, lease=0.2, outage_timeout=3),
    ):
        judge.is_down = True
        began = time.monotonic()
        with pytest.raises(Unavailable):
            await grade(pipe, 1, url=judge.url)
    assert time.monotonic() - began >= 3


@pytest.mark.parametrize("groups", [20, pytest.param(300, marks=pytest.mark.slow)])
async def test_groups_wait_for_their_judge_and_status_says_so(url, run, groups):
    async with (
        Service() as judge,
        Pipeline(url, run) as pipe,
        serving(url, run, rewarder(f"{MODULE}:judge", processes=1), lease=1),
    ):
        judge.is_down = True
        graded = grade(pipe, groups, url=judge.url)
        [worker] = await shown(url, run, "waits for a service")
        await asyncio.sleep(groups / 30)
        judge.is_down = False
        assert rewards(await graded) == {(1, 2)}
    assert "RemoteDisconnected" in worker["problem"] and "service.py, line" in worker["problem"]
    assert (judge.answers[200], judge.answers["reset"] < 60) == (groups, True)


async def test_a_function_that_fails_on_what_it_has_graded_before_is_away(any_url, run):
    role = rewarder(f"{MODULE}:judge_that_hides_outages", processes=1)
    async with Service() as judge, Pipeline(any_url, run) as pipe, serving(any_url, run, role, lease=1):
        await grade(pipe, 1, url=judge.url)
        judge.is_down = True
        graded = grade(pipe, 3, url=judge.url)
        await shown(any_url, run, "KeyError: 'choices'")
        judge.is_down = False
        assert rewards(await graded) == {(1, 2)}


@pytest.mark.slow
async def test_under_a_rate_limit_each_sample_is_graded_once(any_url, run):
    role = rewarder(f"{MODULE}:judge_each", processes=1)
    async with Service() as judge, Pipeline(any_url, run) as pipe, serving(any_url, run, role, lease=1):
        judge.rate = 10  # less than a group needs
        groups = await grade(pipe, 4, ["a"] * 16, extra_info={"url": judge.url}, answer=1)
    assert (rewards(groups), judge.answers[200], judge.answers[429] > 0) == ({(1,) * 16}, 64, True)


@pytest.mark.slow
async def test_an_outage_ends_in_a_failure_at_its_deadline(url, run):
    role = rewarder(f"{MODULE}:judge", processes=1)
    async with (
        Service() as judge,
        Pipeline(url, run) as pipe,
        serving(url, run, role, lease=1, outage_timeout=1),
    ):
        judge.is_down = True
        for _ in range(50):
            await pipe.submit("q", completions=["a"], meta={"url": judge.url}, stages=["reward"])
        batches = [batch async for batch in pipe.results(50, until_empty=True, timeout=30)]
    assert [failure.code for batch in batches for failure in batch.failures] == ["unavailable"] * 50


async def test_a_job_whose_own_service_is_away_holds_up_no_other(any_url, run):
    role = rewarder(f"{MODULE}:judge", processes=1)
    async with (
        Service() as up,
        Service() as down,
        Pipeline(any_url, run) as pipe,
        serving(any_url, run, role, lease=1),
    ):
        down.is_down = True
        waiting = grade(pipe, 3, url=down.url)
        await until(lambda: down.answers["reset"] >= 3)
        assert rewards(await grade(pipe, 100, url=up.url)) == {(1, 2)}
        down.is_down = False
        assert rewards(await waiting) == {(1, 2)}


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "groups"), [(AGENT, 150), (f"{MODULE}:Shop", 10)])
async def test_episodes_wait_for_their_tool_service(any_url, run, agent, groups):
    async with (
        Service() as tool,
        Pipeline(any_url, run) as pipe,
        serving(any_url, run, stubs()[0], episodes(agent), lease=4),
    ):
        tool.is_down = True
        played = play(pipe, groups, do="uses_a_service", url=tool.url)
        await shown(any_url, run, "waits for a service")
        await asyncio.sleep(3)
        tool.is_down = False
        assert rewards(await played) == {(1, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("completions", [["bb"], ["a", "bb", "a", "bb"]])
async def test_a_reward_host_without_the_key_loses_no_sample(
    any_url, run, processes, monkeypatch, completions
):
    for key in ("abc", None):
        monkeypatch.setenv("JUDGE_KEY", key) if key else monkeypatch.delenv("JUDGE_KEY")
        processes.worker(any_url, run, "reward", f"--reward={MODULE}:judge_with_key", "--lease=4")
    await joined(any_url, run, 2)
    async with Pipeline(any_url, run) as pipe:
        groups = await grade(pipe, 60, completions)
    assert rewards(groups) == {tuple(3 * (text == "bb") for text in completions)}
    assert (await state(any_url, run))["counts"]["retried"] > 0


@pytest.mark.slow
async def test_an_episode_host_without_the_key_loses_no_group_and_is_shown(any_url, run, monkeypatch):
    async with Pipeline(any_url, run) as pipe, serving(any_url, run, stubs()[0], episodes(), lease=4):
        monkeypatch.setenv("JUDGE_KEY", "abc")
        async with serving(any_url, run, episodes(), lease=4):
            await joined(any_url, run, 3)
            assert rewards(await play(pipe, 60, do="uses_a_key")) == {(3, 3)}
            await shown(any_url, run, "KeyError: 'JUDGE_KEY' (agents.py, line")


async def refuses(url, run, role, words):
    await joined(url, run, 1)
    async with Connection(url, run) as connection:
        with pytest.raises(ModelRefused, match=words):
            await Worker(connection, role(connection) if callable(role) else role, WorkerConfig()).run()


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["mine.py", "helper.py"])
async def test_one_path_with_other_code_is_refused(any_url, run, tmp_path, changed):
    (tmp_path / "helper.py").write_text("WORTH = 1\n")
    (tmp_path / "mine.py").write_text("from helper import WORTH\ndef f(completions): return [WORTH]\n")
    name = f"{tmp_path}/mine.py:f"
    async with serving(any_url, run, rewarder(name)):
        with (tmp_path / changed).open("a") as file:
            file.write("WORTH = 0\n")
        await refuses(any_url, run, rewarder(name), "its code differs")


@pytest.mark.slow
async def test_a_file_that_changes_under_a_worker_is_not_used(any_url, run, tmp_path):
    file = tmp_path / "mine.py"
    code = "import os\ndef f(completions): return [os._exit(1) if completions == ['die'] else 1]\n"
    file.write_text(code)
    async with (
        Pipeline(any_url, run) as pipe,
        serving(any_url, run, rewarder(f"{file}:f", processes=1), lease=1),
    ):
        file.write_text(code.replace("else 1", "else 22"))
        ends_the_process = grade(pipe, 1, ["die"])
        await shown(any_url, run, "has changed")
        ends_the_process.cancel()
        graded = grade(pipe, 1, ["a"])
        await asyncio.sleep(1)
        file.write_text(code)
        assert rewards(await graded) == {(1,)}


@pytest.mark.slow
@pytest.mark.parametrize("other", [episodes("tests.support.agents:tools"), episodes(max_turns=3)])
async def test_another_agent_is_refused(any_url, run, other):
    async with serving(any_url, run, episodes()):
        await refuses(any_url, run, other, "another agent")


async def test_progress_over_the_limit_fails_the_job(any_url, run, monkeypatch):
    monkeypatch.setattr(limits, "PROGRESS_BYTES", 100_000)
    async with Pipeline(any_url, run) as pipe, serving(any_url, run, stubs()[0], episodes()):
        await joined(any_url, run, 2)
        assert rewards(await play(pipe, 1, do="saves_much", bytes=10_000)) == {(1, 1)}
        with pytest.raises(InvalidRequest, match="saved progress") as raised:
            await play(pipe, 1, do="saves_much", bytes=20_000)
    assert raised.value.code == "too_large"
