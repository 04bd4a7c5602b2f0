"""Episodes of Anthropic's SDK, OpenAI's Responses and the Agents SDK, whose worker is killed."""

import asyncio

import pytest

from pipeline import Pipeline, Sampling
from tests.pipeline.gateway.test_chat import SCRIPT, model, role_for  # noqa: F401
from tests.support.agents import notes
from tests.support.processes import until
from tests.support.scripted_model import EOS
from tests.support.serving import episodes, serving

AGENT = "tests.support.sdk_agents:solve"
CASES = 6


@pytest.mark.slow
@pytest.mark.expect_log("no live episode worker")
async def test_each_sdk_gives_one_sequence_across_a_kill(any_url, run, processes, model, tmp_path):  # noqa: F811
    generate, turns = role_for(model), []
    handle = generate.handle
    generate.handle = lambda job, context: turns.append(job.id) or handle(job, context)
    async with serving(any_url, run, generate), Pipeline(any_url, run) as pipe:
        worker = processes.worker(any_url, run, "episode", "--agent", AGENT, "--lease=2")
        sampling, meta = Sampling(n=CASES, temperature=0), {"folder": str(tmp_path)}
        job = asyncio.create_task(
            pipe.generate("Count.", sampling, stages=["episode"], meta=meta, timeout=180)
        )
        await until(lambda: job.done() or all("paused" in notes(tmp_path, i) for i in range(CASES)), 120)
        worker.kill()
        (tmp_path / "go").touch()
        async with serving(any_url, run, episodes(AGENT)):
            group = await job

    assert [(sample.error, sample.reward, sample.branches) for sample in group.samples] == [
        (None, 3, None)
    ] * CASES
    assert len(turns) == 3 * CASES  # no turn was sampled again
    decode = generate._engine.tokenizer.decode
    for index, sample in enumerate(group.samples):
        pairs = list(zip(sample.token_ids, sample.loss_mask, strict=True))
        assert decode([id for id, loss in pairs if loss], [], special=True) == "".join([*SCRIPT, EOS]) * 3
        context = decode([id for id, loss in pairs if not loss], [], special=True)
        assert "<tool_response>\nsum 3\n" in context
        assert "<tool_response>\nsum 4\n" in context
        assert "hmm" not in context
        assert notes(tmp_path, index).count("sum 3") == 1
