"""The agents of the docs and the examples, with OpenAI's SDK and real checkpoints."""

import json
import re
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pipeline import Pipeline, Sampling
from tests.support.models import oracle
from tests.support.scripted_model import real_template, save_scripted
from tests.support.serving import episodes, serving
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.slow


@pytest.fixture
def documented(tmp_path):
    """The file of the docs' agent and environment class."""
    path = tmp_path / "documented.py"
    blocks = re.findall(
        r"```py\n((?:# agent.py|class ).*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL
    )
    path.write_text("".join(blocks))
    return path


@pytest.fixture
def play(any_url, run):
    async def play(model, agent, sampling, **meta):
        generate = Generate(NativeEngine(ModelRunner(model, "cpu", cache_gib=0.05)))
        async with (
            serving(any_url, run, generate, episodes(agent, max_turns=4)),
            Pipeline(any_url, run) as pipe,
        ):
            return await pipe.generate("Count.", sampling, stages=["episode"], meta=meta, timeout=120)

    return play


def calling(folder, arguments, name="add"):
    """Save a model that always calls the tool `name`, in four tokens."""
    call = json.dumps({"name": name, "arguments": arguments})
    return save_scripted(folder, ["<tool_call>", f"\n{call}\n", "</tool_call>"], real_template("qwen2_5"))


def tool_results(sample):
    return [message["content"] for message in sample.messages if message["role"] == "tool"]


async def test_an_episodes_logprobs_are_those_of_a_plain_forward_pass(play, tiny, documented):
    group = await play(tiny(), f"{documented}:solve", Sampling(n=2, max_tokens=6, temperature=0.5, seed=1))
    assert [(sample.reward is None, len(sample.messages)) for sample in group.samples] == [(False, 4)] * 2
    for sequence in group.sequences:
        expected = oracle(tiny(), group.prompt_ids, sequence.token_ids, 0.5)
        masked = [drawn * value for drawn, value in zip(sequence.loss_mask, expected, strict=True)]
        assert sequence.logprobs == pytest.approx(masked, abs=1e-3)


async def test_the_example_calls_its_tool(play, tmp_path):
    model = calling(tmp_path, {"a": 3, "b": 4})
    [sample] = (await play(model, f"{ROOT}/examples/agent.py:solve", Sampling(temperature=0))).samples
    assert (sample.reward, sample.num_loss_tokens, sample.branches) == (0, 4 * 4, None)
    assert tool_results(sample) == ["7"] * 3


async def test_an_environment_class_gives_tools_and_a_reward(play, tmp_path):
    model = calling(tmp_path, {"amount": 2})
    [sample] = (await play(model, "tests.support.agents:Counter", Sampling(temperature=0), start=10)).samples
    assert (sample.reward, sample.num_loss_tokens, sample.branches) == (18, 4 * 4, None)
    assert sample.messages[0]["content"] == "Count. The count is 10."
    assert tool_results(sample) == ["12", "14", "16"]


@pytest.fixture
def play_openenv(play, monkeypatch):
    async def play_openenv(model, sessions):
        """Play against a server that gives each socket its list of answers. Returns also what it received."""
        received = []

        async def schema(request):
            return web.json_response({"action": {"type": "object"}})

        async def session(request):
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            for answer in sessions.pop(0):
                received.append(await socket.receive_json())
                await socket.send_json(answer)
            return socket

        app = web.Application()
        app.add_routes([web.get("/schema", schema), web.get("/ws", session)])
        agent = f"{ROOT}/examples/openenv_agent.py:play"
        async with TestServer(app) as server:
            monkeypatch.setenv("OPENENV_URL", str(server.make_url("")))
            [sample] = (await play(model, agent, Sampling(temperature=0, seed=5))).samples
        return sample, received

    return play_openenv


async def test_the_openenv_example_waits_for_a_session_and_sums_the_rewards(play_openenv, tmp_path):
    full = {"type": "error", "data": {"code": "CAPACITY_REACHED", "message": "full"}}
    invalid = {"type": "error", "data": {"code": "VALIDATION_ERROR", "message": "invalid"}}
    start, first, last = (
        {"type": "observation", "data": {"observation": {"turn": turn}, "reward": reward, "done": turn == 2}}
        for turn, reward in enumerate([None, 0.25, 0.5])
    )
    model = calling(tmp_path, {"a": 3}, name="step")
    sample, received = await play_openenv(model, [[full], [start, first, invalid, last]])
    assert (sample.reward, sample.branches) == (0.75, None)
    assert tool_results(sample) == ['{"turn": 1}', '{"error": "the action does not fit the schema"}']
    assert received == [{"type": "reset", "data": {"seed": 5}}] * 2 + [{"type": "step", "data": {"a": 3}}] * 3


async def test_the_openenv_example_takes_no_step_for_another_tool(play_openenv, tmp_path):
    start = {"type": "observation", "data": {"observation": {}, "reward": None, "done": False}}
    sample, received = await play_openenv(calling(tmp_path, {"a": 3}, name="echo"), [[start]])
    assert (sample.reward, received) == (0, [{"type": "reset", "data": {"seed": 5}}])
    assert tool_results(sample) == ['{"error": "the only tool is step"}'] * 3
