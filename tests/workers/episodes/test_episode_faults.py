"""Episodes whose worker stops or is frozen."""

import asyncio
import os
import signal
import socket

import pytest

from pipeline import Pipeline, Sampling
from tests.support.agents import notes
from tests.support.episodes import AGENT, Counting, is_gone
from tests.support.processes import until
from tests.support.serving import episodes, serving
from workers.episodes.fork_server import _Server
from workers.episodes.processes import AgentProcesses


async def play(url, run, folder, do, **meta):
    async with Pipeline(url, run) as pipe:
        meta |= {"do": do, "folder": str(folder)}
        group = await pipe.generate("Hi", Sampling(max_tokens=8), stages=["episode"], meta=meta, timeout=60)
    return group.samples[0]


async def test_a_stopping_worker_ignores_an_agent_that_saw_its_url_fail(any_url, run, tmp_path, monkeypatch):
    run_processes = AgentProcesses.run

    async def end_late(self):
        """As on a busy machine, the agent lives long enough to return."""
        running = asyncio.create_task(run_processes(self))
        try:
            await asyncio.shield(running)
        finally:
            await until(lambda: "refused" in notes(tmp_path))
            await asyncio.sleep(0.2)
            running.cancel()
            await asyncio.wait([running])

    monkeypatch.setattr(AgentProcesses, "run", end_late)
    async with serving(any_url, run, Counting()):
        async with serving(any_url, run, episodes()):
            moved = asyncio.create_task(play(any_url, run, tmp_path, "asks_until_refused"))
            await until(lambda: notes(tmp_path))
        (tmp_path / "go").touch()
        async with serving(any_url, run, episodes()):
            assert (await moved).reward == 1


def test_the_fork_server_leaves_no_closed_socket_for_late_signals():
    ours, theirs = socket.socketpair()
    theirs.close()
    server = _Server(print, ours)
    handler = signal.getsignal(signal.SIGCHLD)
    with ours, server._signals, server._signal_writer:
        server.serve()
        signal.signal(signal.SIGCHLD, handler)
        assert signal.set_wakeup_fd(-1) == -1


@pytest.mark.slow
@pytest.mark.expect_log("no live episode worker")
async def test_a_frozen_worker_runs_no_tool_that_has_returned_elsewhere(any_url, run, processes, tmp_path):
    async with serving(any_url, run, Counting()):
        worker = processes.worker(any_url, run, "episode", "--agent", AGENT, "--lease=1")
        moved = asyncio.create_task(play(any_url, run, tmp_path, "tools", pause=[0]))
        await until(lambda: len(notes(tmp_path)) == 4)
        os.kill(worker.pid, signal.SIGSTOP)
        (tmp_path / "go").touch()  # the agent asks the frozen worker whether its next call has a result
        async with serving(any_url, run, episodes()):
            assert (await moved).reward == 0
        os.kill(worker.pid, signal.SIGCONT)
        await until(lambda: is_gone(notes(tmp_path)[3].split()[1]))
    assert notes(tmp_path).count("tool 2") == 1
