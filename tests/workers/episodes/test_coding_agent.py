"""The example's coding agent, whose worker is killed."""

import asyncio
import json
from pathlib import Path

import pytest

from pipeline import Pipeline, Sampling
from tests.pipeline.gateway.test_chat import role_for
from tests.support.processes import until
from tests.support.scripted_model import real_template, save_scripted
from tests.support.serving import episodes, serving

AGENT = f"{Path(__file__).parents[3]}/examples/coding_agent.py:solve"
TURNS = 8


@pytest.mark.slow
@pytest.mark.expect_log("no live episode worker")
async def test_its_files_are_back_after_a_kill(real_url, run, processes, tmp_path):
    # Each turn adds a line to the program, and prints something that a replay does not.
    call = {"name": "shell", "arguments": {"command": "echo 'print(7)' >> main.py; date +%N"}}
    script = ["<tool_call>", f"\n{json.dumps(call)}\n", "</tool_call>"]
    generate = role_for(save_scripted(tmp_path, script, real_template("qwen3")))
    handle, turns, killed = generate.handle, [], asyncio.Event()

    async def hold_the_fourth(job, context):
        turns.append(job.id)
        if len(turns) == 4:
            await killed.wait()
        return await handle(job, context)

    generate.handle = hold_the_fourth
    async with serving(real_url, run, generate), Pipeline(real_url, run) as pipe:
        worker = processes.worker(real_url, run, "episode", "--agent", AGENT, "--lease=2")
        meta = {"stdin": "", "stdout": "7\n" * TURNS}
        job = asyncio.create_task(
            pipe.generate("Write it.", Sampling(temperature=0), stages=["episode"], meta=meta, timeout=120)
        )
        await until(lambda: job.done() or len(turns) == 4, 90)
        worker.kill()
        killed.set()
        async with serving(real_url, run, episodes(AGENT)):
            [sample] = (await job).samples

    assert (sample.error, sample.reward, sample.branches) == (None, 1, None)
    assert len(turns) <= TURNS + 1  # only the turn in flight may be sampled again
