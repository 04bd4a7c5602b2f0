"""Episodes from a job to its samples, with agents in real processes."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from pipeline import InvalidRequest, Pipeline, Sampling
from pipeline.config import WorkerConfig
from pipeline.protocol.errors import UniformRewards
from pipeline.serving.role import JobContext
from pipeline.stats.tally import floored_rewards
from tests.support.agents import notes
from tests.support.episodes import AGENT, Counting, is_gone
from tests.support.processes import rollstream, until
from tests.support.serving import episodes, serving
from workers.engine.stub import logprob_of
from workers.episodes.processes import AgentProcesses
from workers.roles.episode import Episodes


@pytest.fixture
def play(any_url, run, tmp_path):
    async def play(do, n=1, folder=tmp_path, skip_uniform=False, **meta):
        folder.mkdir(exist_ok=True)
        async with Pipeline(any_url, run) as pipe:
            meta |= {"do": do, "folder": str(folder)}
            sampling = Sampling(n=n, max_tokens=8, seed=7)
            return await pipe.generate(
                "Hi", sampling, stages=["episode"], meta=meta, skip_uniform=skip_uniform, timeout=60
            )

    return play


@pytest.fixture
def workers(any_url, run):
    @asynccontextmanager
    async def workers(step_seconds=0.0, **options):
        generate = Counting(step_seconds)
        async with serving(any_url, run, generate, episodes(**options)):
            yield generate

    return workers


def drawn_text(sample):
    return bytes(id for id, drawn in zip(sample.token_ids, sample.loss_mask, strict=True) if drawn).decode()


def replies(sample):
    return "".join(message["content"] for message in sample.messages if message["role"] == "assistant")


@pytest.mark.slow
async def test_one_turns_constraint_reaches_the_trainer(fake_url, run, tmp_path):
    from tests.support.models import SMOL
    from workers.cli.build import build_engine
    from workers.roles.generate import Generate
    from workers.training.tensors import to_tensors

    config = WorkerConfig(model=SMOL, device="cpu", cache_gib=0.05)
    async with (
        serving(fake_url, run, Generate(build_engine(config)), episodes(model=SMOL)),
        Pipeline(fake_url, run) as pipe,
    ):
        meta = {"do": "constrained", "folder": str(tmp_path)}
        group = await pipe.generate(
            "Hi", Sampling(max_tokens=6, seed=1), stages=["episode"], meta=meta, timeout=80
        )
    [sample] = group.samples
    batch = to_tensors([group])
    free = sample.versions[0].end
    masses = batch.kept_logmass[batch.completion_mask].tolist()
    assert (sample.reward, masses[:free], masses[free] < 0) == (1, [0] * free, True)


async def test_each_episode_is_one_masked_sample(workers, play):
    async with workers(max_episodes=2):
        group = await play("tools", n=3)
        with pytest.raises(UniformRewards):
            await play("tools", skip_uniform=True)
    assert [sample.reward for sample in group.samples] == [0, 1, 2]
    assert len(set(map(drawn_text, group.samples))) == 3
    for sample in group.samples:
        assert (drawn_text(sample), sum(sample.loss_mask), sample.branches) == (replies(sample), 24, None)
        pairs = zip(sample.token_ids, sample.loss_mask, strict=True)
        assert sample.logprobs == [drawn * logprob_of(id) for id, drawn in pairs]
        assert b"tool 1" in bytes(group.prompt_ids + sample.token_ids)


@pytest.mark.parametrize("replay", [True, False])
async def test_an_episode_goes_on_at_another_worker(replay, any_url, run, play, tmp_path):
    generate = Counting()
    async with serving(any_url, run, generate):
        async with serving(any_url, run, episodes(max_episodes=1)):  # so the first ends before the second
            moved = asyncio.create_task(play("tools", n=2, pause=[1]))
            await until(lambda: len(notes(tmp_path, 1)) == 4)
            await asyncio.sleep(0.1)
        await until(lambda: is_gone(notes(tmp_path, 1)[3].split()[1]))
        (tmp_path / "go").touch()
        async with serving(any_url, run, episodes(replay=replay)):
            moved = await moved
            assert generate.turns == (6 if replay else 8)
            undisturbed = await play("tools", n=2, folder=tmp_path / "other")
    assert (moved.prompt_ids, moved.samples) == (undisturbed.prompt_ids, undisturbed.samples)
    assert notes(tmp_path, 0) == ["start", "tool 0", "tool 1", "tool 2"]
    counts = [notes(tmp_path, 1).count(text) for text in ("start", "tool 0", "tool 1", "tool 2")]
    assert counts == ([2, 1, 1, 1] if replay else [2, 2, 2, 1])


async def test_a_killed_agent_is_replayed_and_trains_on_its_last_attempt(workers, play, tmp_path):
    async with workers() as generate:
        [sample] = (await play("tools_async")).samples
        assert (sample.rewards, sample.reward) == ({"right": 1, "tidy": 0.5}, 1.5)
        assert (notes(tmp_path), generate.turns) == (["a", "a", "killed"], 1)

        [sample] = (await play("diverges", folder=tmp_path / "other")).samples
    assert (generate.turns, sample.branches, sample.messages[2]["content"]) == (4, None, "attempt 1")
    assert drawn_text(sample) == replies(sample)


@pytest.mark.expect_log("episode . of job")
async def test_a_bad_episode_costs_only_itself(workers, play, tmp_path):
    async with workers(episode_timeout=2, max_turns=4):
        *failed, good = (await play("misbehaves", n=9)).samples
        await until(lambda: is_gone(*notes(tmp_path, 2)))
    assert (good.reward, sum(good.loss_mask)) == (1, 8)
    assert {sample.reward for sample in failed} == {None}
    # Each is trained against, as the worst of its group, but for the one that was killed from outside.
    assert [sample.num_loss_tokens for sample in failed] == [8, 8, 8, 8, 8, 0, 32, 8]
    assert floored_rewards([*failed, good]) == [1, 1, 1, 1, 1, None, 1, 1, 1]
    expected = [
        ("agent_error", "KeyError: 'no such tool' (agents.py, line"),
        ("agent_crashed", "status 3"),
        ("episode_timeout", "more than 2 s"),
        ("agent_error", "not finite"),
        ("agent_error", "must return a number"),
        ("interrupted", "SIGKILL"),
        ("turn_limit", "4 turns"),
        ("agent_error", "only plain data"),
    ]
    for sample, (code, words) in zip(failed, expected, strict=True):
        assert sample.error.code == code and words in sample.error.message


@pytest.mark.expect_log("episode 0 of job", "device is lost")
@pytest.mark.slow
async def test_a_fault_of_ours_gets_no_reward_although_the_agent_swallows_it(any_url, run, play):
    # A failed turn is tried again after a heartbeat, which a short lease makes short.
    async with serving(any_url, run, Counting(), lease=0.8), serving(any_url, run, episodes()):
        failed, good = (await play("swallows_errors", n=2)).samples
    assert (failed.reward, failed.error.code, good.reward) == (None, "generation_failed", 0)
    assert "device is lost" in failed.error.message


async def test_slow_generation_costs_the_agent_neither_its_time_nor_its_reward(workers, play, tmp_path):
    async with workers(episode_timeout=1) as generate:
        generate.open.clear()
        group = asyncio.create_task(play("gives_up"))
        await until(lambda: "gave up" in notes(tmp_path))
        generate.open.set()
        [sample] = (await group).samples
        assert (sample.reward, generate.turns) == (1, 1)

        generate.open.clear()
        group = asyncio.create_task(play("tools"))
        await until(lambda: generate.turns == 2)
        await asyncio.sleep(1.1)
        generate.open.set()
        assert (await group).samples[0].error is None


async def test_retries_get_the_stored_reply_and_equal_requests_are_new_draws(workers, play):
    async with workers(step_seconds=0.02) as generate:
        [sample] = (await play("retries")).samples
    assert (sample.error, sample.reward, generate.turns, len(sample.sequences)) == (None, None, 3, 3)


async def test_bad_requests_are_refused_and_the_episode_goes_on(workers, play, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_API_KEY", "secret")
    async with workers(max_turns=2):
        [sample] = (await play("bad_requests")).samples
    assert notes(tmp_path) == ["401 http_401", *["400 invalid_request"] * 7, "400 prompt_too_long"]
    assert (sample.reward, sample.num_loss_tokens) == (1, 3 + 8)


@pytest.mark.parametrize(
    ("name", "words"),
    [("nowhere.py:solve", "No such file"), ("tests.support.agents:note", "one argument")],
)
def test_a_bad_agent_is_refused_at_start(name, words):
    with pytest.raises(InvalidRequest, match=words):
        AgentProcesses(name)


@pytest.mark.slow
@pytest.mark.expect_log("no live episode worker")
async def test_a_killed_worker_takes_its_agents_along_and_its_episodes_go_on(
    any_url, run, processes, play, tmp_path
):
    def start():
        return processes.worker(any_url, run, "episode", "--agent", AGENT, "--lease=1")

    generate = Counting()
    async with serving(any_url, run, generate):
        worker = start()
        moved = asyncio.create_task(play("tools", pause=[0]))
        stuck = asyncio.create_task(play("holds_the_gil", folder=tmp_path / "stuck"))
        await until(lambda: len(notes(tmp_path)) == 4 and len(notes(tmp_path / "stuck")) == 2)
        worker.kill()
        stuck.cancel()
        await until(lambda: all(map(is_gone, notes(tmp_path / "stuck"))))
        (tmp_path / "go").touch()
        start()
        [sample] = (await moved).samples
    assert (generate.turns, notes(tmp_path).count("tool 0"), sum(sample.loss_mask)) == (3, 1, 24)


@pytest.mark.slow
def test_run_starts_an_episode_worker_and_grades_what_the_agent_does_not(tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "Hi", "do": "streams", "answer": "-"}\n')
    flags = "--engine=stub", "--agent", AGENT, "--reward=exact_match", "--max-tokens=5"
    result = rollstream("run", prompts, "-o", "-", *flags)
    assert result.returncode == 0, result.stderr
    [sample] = json.loads(result.stdout)["samples"]
    assert (sample["reward"], sum(sample["loss_mask"]), "branches" in sample) == (0, 10, False)


@pytest.mark.slow
def test_a_row_whose_episodes_all_failed_is_failed_and_can_be_retried(tmp_path):
    row = {"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "add"}}]}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    agent = tmp_path / "mended.py"
    flags = "--engine=stub", f"--agent={agent}:solve"
    command = "run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *flags
    agent.write_text("def solve(episode): return 1 / 0")
    result = rollstream(*command)
    assert result.returncode == 1 and "--retry-failed" in result.stderr
    agent.write_text("def solve(episode): return len(episode.tools)")  # which needs no --chat
    assert "mean reward 1.000" in rollstream(*command, "--retry-failed").stderr


async def test_stored_progress_is_replayed(any_url, run, tmp_path):
    """Of two episodes, the first had ended. The second had had two of its three turns."""
    saved = (Path(__file__).parents[2] / "fixtures" / "episode-progress-1.msgpack").read_bytes()

    class Resuming(Episodes):
        async def handle(self, job, context):
            return await super().handle(job, JobContext(bytearray(saved)))

    generate = Counting()
    async with (
        serving(any_url, run, generate, lambda connection: Resuming(connection, WorkerConfig(agent=AGENT))),
        Pipeline(any_url, run) as pipe,
    ):
        meta = {"do": "tools", "folder": str(tmp_path)}
        group = await pipe.generate("Hi", Sampling(n=2, max_tokens=8, seed=7), stages=["episode"], meta=meta)
    assert [(sample.reward, sample.num_loss_tokens) for sample in group.samples] == [(0, 24), (1, 24)]
    assert (generate.turns, notes(tmp_path, 0), notes(tmp_path, 1)) == (1, [], ["start", "tool 2"])
