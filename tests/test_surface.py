"""What the released docs show must keep working: names, keywords, fields, commands, flags and routes.

Each keyword is passed in a real call. Signatures, and fields that no page shows, are free to change.
"""

import asyncio
import json
import subprocess
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path

import msgpack
import pytest
import redis
import torch

import pipeline
import workers
from pipeline import BlockingPipeline, Executor, Pipeline, Sampling, Span
from pipeline.config import WorkerConfig
from pipeline.gateway import app
from tests.support.commands import COMMANDS
from tests.support.serving import rewarder, serving, stubs
from workers import Publisher, SplitClient, Tensors, TrlRollouts, to_tensors
from workers.engine.model_runner import ModelRunner
from workers.engine.stub import StubEngine
from workers.roles.episode import Episodes
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.roles.split import Split

RUN = "--redis --run"
SAMPLING = "--max-tokens --temperature --top-p --top-k --seed --stop --ignore-eos"
TEMPLATE = "--chat-template --chat-template-kwargs --processor-kwargs"
PROMPTS = f"--prompt-column --encoding --chat --system --system-column {TEMPLATE}"
ENGINE = """--model --engine --dtype --deterministic --threads --memory-share --cache-gib --cache-share
    --max-sequences --step-tokens --step-seconds --engine-python --engine-args"""
PLACE = "--device --engine-url --engine-model"
WORKERS = f"""{RUN} {ENGINE} --engine-weights --engine-key --engine-timeout --keep-kv --response-template
    --agent --max-episodes --max-turns --episode-timeout --episode-host --no-replay --history-mib --lease
    --reward --reward-timeout --reward-processes --reward-concurrency --stall-timeout --no-drafts"""
FLAGS = {
    "run": f"""{WORKERS} {PLACE} {PROMPTS} {SAMPLING} -n -o --output --reference --teacher --stages
        --score-top-logprobs --prompts-only --retry-failed --worker-timeout""",
    "train": f"""{WORKERS} {PLACE} {PROMPTS} -n --max-tokens --temperature --seed --steps --out --groups
        --micro-batch-tokens --learning-rate --beta --teacher --teacher-weight --score-top-logprobs --store
        --max-staleness --skip-uniform --skip-uniform-on --save-every --eval --eval-every --no-rollouts""",
    "up": f"{WORKERS} --reference --teacher --devices --reference-workers --grace",
    "worker": f"{WORKERS} {PLACE} --name --layers --grace --session-timeout",
    "check": f"{ENGINE} {PLACE} --prompt-tokens",
    "split": f"{RUN} {SAMPLING} --model --layers --chat --system --json --threads --device --dtype",
    "serve": f"""{RUN} {TEMPLATE} --host --port --tokenizer --api-key --no-auth --max-jobs --max-body
        --weight-store --weights-from""",
    "view": f"{RUN} --host --port --tokenizer --api-key",
    "report": "--pass-reward --pass-threshold -k --json",
    "publish": f"{RUN} --store --dtype",
    "status": f"{RUN} --watch --json",
    "dead": f"{RUN} --json",
    "delete": f"{RUN} --force",
}
ROUTES = {
    "GET": "/livez /health /health_generate /metrics /v1/models /get",
    "POST": """/generate /v1/completions /v1/chat/completions /inference/v1/generate /tokenize /upload
        /pause /update_weights /resume""",
}
ERRORS = {
    "InvalidRequest": "invalid_request too_large model_refused",
    "PromptTooLong": "prompt_too_long",
    "BadWeights": "bad_weights",
    "BadMessage": "bad_message unknown_format",
    "NonFinite": "non_finite",
    "DeadLettered": "dead_lettered",
    "ImageLost": "image_lost",
    "WorkerError": "worker_error",
    "VersionUnavailable": "version_unavailable",
    "RewardFailed": "reward_failed",
    "Dropped": "stale uniform_rewards",
    "NoWorkers": "no_workers",
    "QueueFull": "queue_full",
    "JobTimeout": "timeout",
    "RedisUnavailable": "redis_unavailable",
}
NAMES = {
    pipeline: f"""Batch BlockingPipeline Evaluation Executor Failure Group Pipeline PipelineError Sample
        Sampling Scores Span {" ".join(ERRORS)}""",
    workers: """Publisher Recipe SplitClient Tensors TrlRollouts advantages completion_logprobs policy_loss
        reverse_kl to_tensors""",
}
SHORT = Sampling(n=2, max_tokens=3)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_its_flags(command):
    flags = {flag for one in COMMANDS[command].params for flag in one.opts + one.secondary_opts}
    assert set(FLAGS[command].split()) - flags == set()


@pytest.mark.parametrize("method", ROUTES)
def test_the_gateway_has_its_routes(method):
    documented = {f"{method} {path}" for path in ROUTES[method].split()}
    assert documented - {*app.OPEN_ROUTES, *app.PROTECTED_ROUTES} == set()


@pytest.mark.parametrize("package", NAMES)
def test_a_package_exports_its_names(package):
    exported = {name for name in package.__all__ if getattr(package, name)}
    assert set(NAMES[package].split()) - exported == set()


def test_each_code_has_its_class_of_error():
    for name, codes in ERRORS.items():
        for code in codes.split():
            error = pipeline.Failure("id", code, "why", {}).error
            assert isinstance(error, pipeline.PipelineError) and isinstance(error, getattr(pipeline, name))
            assert (error.code, bool(error.fault)) == (code, True)
    assert {pipeline.PromptTooLong, pipeline.BadWeights} <= set(pipeline.InvalidRequest.__subclasses__())


def test_sampling_has_its_defaults():
    defaults = {"n": 1, "max_tokens": 256, "temperature": 1, "top_k": 0, "top_p": 1, "seed": None}
    defaults |= {"ignore_eos": False, "top_logprobs": 0, "skip_special_tokens": True}
    assert {name: getattr(Sampling(), name) for name in defaults} == defaults


class Threaded:
    """Gives a blocking object's calls the form of an asynchronous one's."""

    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        call = getattr(self._blocking, name)
        if name == "results":
            return lambda *args, **options: Threaded(call(*args, **options))
        return call if name == "state_dict" else partial(asyncio.to_thread, call)

    def __anext__(self):
        return asyncio.to_thread(next, self._blocking)


@pytest.fixture(params=["async", "blocking"])
async def pipe(request, fake_url, run):
    """Each of the two clients, on a run with stub workers and the teacher `big`."""
    options = {"max_jobs": 100, "max_bytes": 2**20, "wait_when_full": False, "lease": 10}
    options |= {"worker_timeout": 60, "redis_timeout": 60, "reply_ttl": 60}
    generate = partial(Generate, StubEngine())
    async with serving(fake_url, run, generate, Reference(StubEngine()), Reference(StubEngine(), "big")):
        if request.param == "async":
            async with Pipeline(url=fake_url, run=run, **options) as pipe:
                yield pipe
        else:
            with BlockingPipeline(url=fake_url, run=run, **options) as pipe:
                yield Threaded(pipe)


@pytest.fixture(params=["generate", "submit"])
def send(request, pipe):
    """Each of the two calls that take a job's keywords. It returns the job's group."""

    async def submit(*args, **options):
        id = await pipe.submit(*args, **options)
        results = pipe.results()
        [group] = (await anext(results)).groups
        await results.commit()
        assert group.id == id
        return group

    return submit if request.param == "submit" else partial(pipe.generate, timeout=60, session="one")


async def test_a_job_takes_its_keywords_and_its_group_has_its_fields(send):
    sampling = Sampling(n=2, max_tokens=3, temperature=0.5, top_k=5, top_p=0.9, seed=1, top_logprobs=2)
    stages = ["generate", "reference", "reference:big"]
    options = {"id": "q", "meta": {"a": 1}, "min_version": 0, "skip_uniform": False, "score_top_logprobs": 4}
    group = await send(prompt="Hi", sampling=sampling, stages=stages, **options)
    assert (group.id, group.prompt, group.prompt_ids, group.meta) == ("q", "Hi", [72, 105], {"a": 1})
    assert (group.sampling, group.seed, group.version, group.sequences) == (sampling, 1, 0, group.samples)
    sample = group.samples[1]
    assert (sample.text.encode(), sample.finish_reason) == (bytes(sample.token_ids), "length")
    assert (sample.versions, sample.sequences) == ([Span(version=0, start=0, end=3)], [sample])
    scores = sample.scores["big"]
    assert sample.logprobs == sample.ref_logprobs == scores.logprobs
    columns = sample.top_token_ids, sample.top_logprobs, scores.top_token_ids, scores.top_logprobs
    assert [torch.tensor(column).shape for column in columns] == [(3, 2), (3, 2), (3, 4), (3, 4)]
    assert len(sample.kept_logmass) == 3
    absent = """logprobs_kind kept_kv reward rewards reward_error starts_in_thinking loss_mask messages
        branches error reply"""
    assert {getattr(sample, name) for name in absent.split()} == {None}

    letters = b"abcdefghijklmnopqrstuvwxyz 0123456789"
    for stop in ({"stop": list(letters.decode())}, {"stop_token_ids": list(letters), "ignore_eos": True}):
        [sample] = (await send([5], Sampling(skip_special_tokens=False, **stop))).samples
        assert (len(sample.token_ids), sample.finish_reason) == (1, "stop")

    options = {"tools": TOOLS, "chat_template_kwargs": {"brief": True}, "chat_template": "{{ messages }}"}
    group = await send(CHAT, SHORT, continue_final_message=True, **options)
    assert bytes(group.prompt_ids).decode() == f"tools: {json.dumps(TOOLS)}\nbrief: true\nuser: Hi\nIt is"

    [sample] = (await send("Hi", completions=["ab"])).samples
    assert (sample.token_ids, len(sample.ref_logprobs)) == ([97, 98], 2)
    rollouts = {"completion_ids": [[7, 8], [9]], "logprobs": [[-1, 0], [-2]], "loss_masks": [[1, 0], [1]]}
    group = await send([5], **rollouts, rewards=[1, 0], versions=[0, [Span(version=0, start=0, end=1)]])
    given = [(one.token_ids, one.logprobs, one.loss_mask, one.reward) for one in group.samples]
    assert (given, group.version) == ([([7, 8], [-1, 0], [1, 0], 1), ([9], [-2], [1], 0)], 0)


async def test_scoring_grading_and_evaluating(pipe, fake_url, run):
    scores = await pipe.score(prompt="Hi", completions=[[7, 8]], name="big", temperature=0.5)
    assert scores == await pipe.score([72, 105], [[7, 8]]) == [[-2.0, -2.25]]
    async with serving(fake_url, run, rewarder("right=last_number", processes=1)):
        group = await pipe.generate("3 + 4?", completions=["7", "8"], meta={"answer": 7})
        stages = ["reward", "reference:big"]
        group = await pipe.rescore(group=group, stages=stages, score_top_logprobs=2, timeout=60)
        assert [(one.reward, one.rewards) for one in group.samples] == [(1, {"right": 1}), (0, {"right": 0})]
        assert len(group.samples[0].scores["big"].top_token_ids[0]) == 2

        item = {"prompt": CHAT, "meta": {"answer": 1234}, "id": "a", "continue_final_message": True}
        options = {"version": 0, "pass_reward": "right", "pass_threshold": 0, "timeout": 60}
        prompts = [item | {"sampling": SHORT}, {"prompt": "Hi", "meta": {"answer": 1234}}]
        done = await pipe.evaluate(prompts=prompts, sampling=SHORT, stages=["generate", "reward"], **options)
    assert isinstance(done, pipeline.Evaluation)
    assert ([one.id for one in done.groups], done.failures, done.version) == (["a", "1"], [], 0)
    expected = {"pass@1": 1, "pass@2": 1, "reward/right": 0, "length": 3, "truncated": 1, "failed": 0}
    assert done.metrics.items() >= expected.items()


async def test_a_trainer_publishes_reads_batches_and_makes_tensors(pipe, fake_url, run, tmp_path):
    with Publisher(store=tmp_path, url=fake_url, run=run, dtype=torch.bfloat16, store_timeout=60) as weights:
        assert weights.publish({"w": torch.zeros(2)}) == 1
        assert weights.publish_collective({"w": torch.ones(2)}, model=None) == 2
        weights.wait()
    await pipe.submit("Hi", SHORT, id="kept", stages=["generate", "reference"], min_version=2)
    await pipe.submit([5], id="uniform", completions=["a", "b"], rewards=[1, 1], skip_uniform=True)
    await pipe.submit([5], id="stale", completions=["a"], versions=[0], meta={"a": 1})
    await pipe.submit([5], id="graded", completions=["a", "bc"], rewards=[1, 0], versions=[2, 2])
    options = {"max_staleness": 1, "on_stale": "drop", "state": [], "timeout": 60, "until_empty": True}
    results = pipe.results(groups=4, save_to=tmp_path / "saved", **options)
    batch = await anext(results)
    assert (batch.version, batch.failures, batch.metrics["dropped"]) == (2, [], 0.5)
    dropped = {one.id: (one.code, one.meta, bool(one.message)) for one in batch.dropped}
    assert dropped == {"uniform": ("uniform_rewards", {}, True), "stale": ("stale", {"a": 1}, True)}
    assert sorted(results.state_dict()["consumed"]) == ["graded", "kept", "stale", "uniform"]
    assert (tmp_path / "saved" / "batches.jsonl").exists()
    await (Threaded(batch) if isinstance(pipe, Threaded) else batch).commit()

    assert isinstance(to_tensors(batch), Tensors)
    graded, kept = sorted(batch.groups, key=lambda group: group.id)
    tensors = to_tensors([kept, kept])
    columns = "input_ids position_ids attention_mask completion_mask old_logprobs ref_logprobs kept_logmass"
    assert {getattr(tensors, name).shape for name in columns.split()} == {(4, 5)}
    assert (tensors.reward_parts, tensors.scores) == (None, None)
    packed = to_tensors([graded], packed=True)
    assert (packed.cu_seqlens.tolist(), packed.rewards.tolist()) == ([0, 2, 5], [1, 0])
    assert packed.advantages.max() > 0 > packed.advantages.min()


async def test_the_executor_and_the_adapter_for_trl(server, tmp_path):
    def script():
        executor = Executor(server.url)
        executor.submit(input_ids=[[5, 6], [7]], sampling_params={"max_new_tokens": 8}, keys=["a", "b"])
        lengths = {one.key(): len(one.result()["output_ids"]) for one in executor.as_completed()}
        executor.join()
        with TrlRollouts(tmp_path, server.url) as rollouts:
            return lengths, callable(rollouts)

    async with serving(server.url, "default", *stubs()):
        assert await asyncio.to_thread(script) == ({"a": 8, "b": 8}, True)


async def test_an_agent_is_given_its_episode(fake_url, run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    (tmp_path / "reader.py").write_text(
        "from tests.support.agents import ask\n"
        "def solve(e):\n"
        "    ask(e, model=e.model)  # with base_url, api_key and messages\n"
        "    given = dict(index=e.index, seed=e.seed, max_turns=e.max_turns, tools=len(e.tools))\n"
        "    return e.meta | given | {'once': e.once(int, '11', base=2)}\n"
    )
    episodes = partial(Episodes, config=WorkerConfig(agent=f"{tmp_path}/reader.py:solve"))
    async with Pipeline(fake_url, run) as pipe, serving(fake_url, run, episodes, *stubs()):
        options = {"stages": ["episode"], "tools": TOOLS, "meta": {"a": 2}}
        [sample] = (await pipe.generate(CHAT[:1], Sampling(max_tokens=3, seed=7), **options)).samples
    assert sample.rewards == {"a": 2, "index": 0, "seed": 7, "max_turns": 100, "tools": 1, "once": 3}
    assert (sample.reward, sample.loss_mask, sample.messages[-1]["content"]) == (113, [1, 1, 1], sample.text)


async def test_split_decode(server, tiny):
    back = ModelRunner(tiny(), "cpu", None, slice(3, None), cache_gib=0.01)
    sampling = Sampling(max_tokens=2, seed=1, ignore_eos=True)
    hidden = torch.ones(2, json.loads(Path(tiny(), "config.json").read_text())["hidden_size"])
    async with (
        serving(server.url, "default", partial(Split, back)),
        SplitClient(tiny(), 3, server.url, threads=torch.get_num_threads(), worker_timeout=60) as client,
    ):
        tokens = [token async for token in client.stream(prompt="Hi", sampling=sampling)]
        [sample] = (await client.generate(prompt="Hi", sampling=sampling)).samples
        async with client.open(sampling=sampling, length=8) as session:
            first, again = await session.step(hidden), await session.step(hidden=hidden, position=0)
    assert "".join(token.text for token in tokens) == sample.text
    assert min(tokens[-1].first_token_seconds, tokens[-1].seconds_per_token, tokens[-1].bytes_sent) > 0
    assert (first.token, first.logprob) == (again.token, again.logprob)


@pytest.mark.slow
@pytest.mark.parametrize(("module", "flag"), [("workers", "--layers"), ("workers.training", "--steps")])
def test_the_released_modules_run_as_programs(module, flag):
    done = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, text=True)
    assert (done.returncode, flag in done.stdout) == (0, True)


async def test_the_released_recipe_for_other_languages_submits_a_job(url, run):
    lua = files("pipeline.streams") / "lua"
    script = (lua / "lib.lua").read_text() + (lua / "submit.lua").read_text()
    body = msgpack.packb({"v": 1, "id": "q1", "prompt": "Hello", "sampling": {"max_tokens": 4, "seed": 1}})

    def submit(id, max_jobs):
        head = ["results", 0, "my-producer", 0, 0, max_jobs, 2**30]
        job = [id, "generate,reference", len(body) + 1000, body]
        with redis.from_url(url, protocol=2) as client:
            return client.eval(script, 1, f"rollstream:{{{run}}}:", *head, *job)

    assert [submit("q1", 10_000), submit("q1", 10_000), submit("q2", 1)] == [[1], [0], []]
    async with pipeline.Pipeline(url, run) as pipe, serving(url, run, *stubs()):
        [group] = (await anext(pipe.results())).groups
    assert (group.id, len(group.samples[0].ref_logprobs)) == ("q1", 4)
