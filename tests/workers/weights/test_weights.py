"""Publishing versions, and workers that follow them."""

import asyncio
import copy
import json
import shutil
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file

from pipeline import BadWeights, InvalidRequest, Pipeline, PipelineError, Sampling, VersionUnavailable
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from tests.support.adapters import lora, rounded, train
from tests.support.models import PARIS, QUESTION, SMOL, C, P, build, ids, oracle, plain, save
from tests.support.processes import rollstream, until
from tests.support.serving import Sharing, serving, state
from tests.support.stores import perturb
from workers import Publisher
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import ModelInput
from workers.roles.generate import Generate
from workers.weights import delta, store, watcher

SAMPLING = Sampling(max_tokens=6, ignore_eos=True, seed=1)


def holds_weights(engine, model):
    """Return whether the engine's weights equal the model's exactly."""
    ours = engine.model.module.state_dict()
    theirs = model.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


class Rig:
    """A run with a client and a publisher, on which a test starts workers."""

    def __init__(self, url, run, folder, pipe):
        self.url = url
        self.run = run
        self.folder = folder
        self.pipe = pipe
        self.publisher = Publisher(folder, url, run, full_every=3)

    @asynccontextmanager
    async def worker(self, name, **options):
        engine = NativeEngine(ModelRunner(name, "cpu", cache_gib=0.05), **options)
        async with serving(
            self.url, self.run, lambda connection: Generate(engine, connection), Sharing(engine), lease=1
        ):
            await until(self.workers)
            yield engine

    async def workers(self):
        return [one for one in (await state(self.url, self.run))["workers"] if one["role"] == "generate"]

    async def publish(self, weights):
        version = await asyncio.to_thread(self.publisher.publish, weights)
        await asyncio.to_thread(self.publisher.wait)
        return version

    def versions(self):
        """Return the folder of each version in the store, by number."""
        return {int(path.name[1:9]): path for path in sorted((self.folder / self.run).iterdir())}

    async def problem(self):
        return next((worker.get("problem") for worker in await self.workers()), None)


@pytest.fixture
async def rig(any_url, run, tmp_path):
    async with Pipeline(any_url, run) as pipe:
        rig = Rig(any_url, run, tmp_path / "store", pipe)
        yield rig
        rig.publisher.close()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
async def test_workers_hold_the_published_bits_through_deltas_and_full_versions(tiny, rig, kind):
    model = build(kind)
    sizes = []
    async with rig.worker(tiny(kind)) as engine:
        for seed in range(4):
            version = await rig.publish(perturb(model, seed))
            sizes.append(sum(file.stat().st_size for file in rig.versions()[version].iterdir()))
            group = await rig.pipe.generate(ids(40), SAMPLING, min_version=version)
            [sample] = group.samples
            assert group.version == seed + 1
            assert holds_weights(engine, model)
            assert sample.logprobs == pytest.approx(oracle(model, ids(40), sample.token_ids), abs=1e-3)
        tied = engine.model.module.get_input_embeddings().weight is engine.model.module.lm_head.weight
    assert tied == model.config.tie_word_embeddings
    assert 10 * max(sizes[1:3]) < min(sizes[0], sizes[3])


async def test_a_late_worker_catches_up_before_it_serves_and_old_versions_go(tiny, rig):
    model = build()
    for seed in range(8):
        await rig.publish(perturb(model, seed))
    assert list(rig.versions()) == [7, 8]
    waiting = asyncio.create_task(rig.pipe.generate([5], SAMPLING))
    async with rig.worker(tiny()) as engine:
        assert (await waiting).version == 8
        assert holds_weights(engine, model)


async def test_a_swap_in_the_middle_splits_the_spans_there(tiny, rig, monkeypatch):
    old = build()
    new = perturb(build(), 0, share=0.5)
    async with rig.worker(tiny(), drafts=False) as engine:
        step = engine._step

        async def paused(plan):
            await step(plan)
            if engine.report().tokens == 10:
                await rig.publish(new)
                await until(lambda: engine._step_lock._waiters)

        monkeypatch.setattr(engine, "_step", paused)
        [sample] = (await rig.pipe.generate(ids(20), Sampling(max_tokens=32, ignore_eos=True))).samples
    assert [tuple(dict(span).values()) for span in sample.versions] == [(0, 0, 10), (1, 10, 32)]
    expected = oracle(old, ids(20), sample.token_ids)[:10] + oracle(new, ids(20), sample.token_ids)[10:]
    assert sample.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
async def test_on_a_real_model_no_prefix_outlives_its_version(smol, rig):
    async def logprob_of_paris(version):
        sampling = Sampling(max_tokens=1, top_logprobs=20)
        [sample] = (await rig.pipe.generate(P, sampling, min_version=version)).samples
        return sample.top_logprobs[0][sample.top_token_ids[0].index(PARIS)]

    def halved(name):
        weights = plain(SMOL).state_dict()
        return {**weights, name: weights[name] / 2}

    async with rig.worker(SMOL):
        await rig.pipe.score(QUESTION, [C])
        assert await logprob_of_paris(0) == pytest.approx(-0.7565, abs=1e-3)
        version = await rig.publish(halved("model.layers.0.self_attn.v_proj.weight"))
        assert await logprob_of_paris(version) == pytest.approx(-0.2511, abs=1e-3)
        assert (await rig.pipe.score(QUESTION, [C]))[0] == pytest.approx([-7.7628, -4.2614], abs=1e-3)

        weights = halved("model.norm.weight")
        version = await rig.publish(weights)
        assert await logprob_of_paris(version) == pytest.approx(-3.1765, abs=1e-3)
        weights["model.final_norm.weight"] = weights.pop("model.norm.weight")
        with pytest.raises(BadWeights, match="final_norm"):
            await rig.publish(weights)
        assert (await state(rig.url, rig.run))["version"] == version


def bad_updates():
    """Return updates that do not fit the model, by a part of the error that each must cause."""
    weights = build().state_dict()
    return {
        "no weight named": {**weights, "model.extra": torch.zeros(1)},
        "lacks": {"model.norm.weight": weights["model.norm.weight"]},
        "shape": {**weights, "model.norm.weight": torch.zeros(3)},
        "tied": {**weights, "lm_head.weight": weights["lm_head.weight"] + 1},
    }


@pytest.mark.expect_log("refused version 1")
@pytest.mark.parametrize("message", list(bad_updates()))
async def test_an_update_that_does_not_fit_is_refused_by_both_sides(tiny, rig, message):
    await rig.publish(bad_updates()[message])  # no worker has told it the layout yet
    async with rig.worker(tiny()) as engine:
        assert message in await until(rig.problem)
        assert engine.version == 0
        assert holds_weights(engine, build())
        assert (await rig.workers())[0]["refusing"]
        with pytest.raises(BadWeights, match=message):
            await rig.publish(bad_updates()[message])
        await rig.publish(build())
        assert (await rig.pipe.generate([5], SAMPLING)).version == 2


@pytest.mark.expect_log("version 1 was not published")
async def test_nan_is_never_announced(rig):
    model = build()
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(BadWeights, match="NaN"):
        await rig.publish(model)
    assert (await state(rig.url, rig.run))["version"] == 0


@pytest.mark.expect_log("refused version 2", "no live generate worker")
@pytest.mark.parametrize("damage", ["flip", "cut", pytest.param("delete", marks=pytest.mark.slow)])
async def test_a_bad_delta_is_refused_and_the_next_version_heals_it(tiny, rig, monkeypatch, damage):
    model = build()
    write = store.WeightStore.write

    def damaging(self, number, *rest):
        version = write(self, number, *rest)
        if number == 2:
            file = rig.versions()[2] / "0000.safetensors"
            body = file.read_bytes()
            if damage == "flip":
                file.write_bytes(body[:-9] + bytes([body[-9] ^ 1]) + body[-8:])
            elif damage == "cut":
                file.write_bytes(body[:-9])
            else:
                file.unlink()
        return version

    monkeypatch.setattr(store.WeightStore, "write", damaging)
    async with rig.worker(tiny()) as engine:
        await rig.pipe.generate([5], SAMPLING, min_version=await rig.publish(perturb(model, 0)))
        first = copy.deepcopy(model)
        await rig.publish(perturb(model, 1))
        assert "refused version 2" in await until(rig.problem)
        with pytest.raises(VersionUnavailable):
            await rig.pipe.generate([5], SAMPLING, min_version=2)
        assert (await rig.pipe.generate([5], SAMPLING)).version == 1
        assert holds_weights(engine, first)
    async with rig.worker(tiny()) as late:
        waiting = asyncio.create_task(rig.pipe.generate([5], SAMPLING))
        await until(rig.problem)
        assert not waiting.done()
        await rig.publish(perturb(model, 2))
        assert (await waiting).version == 3
        assert holds_weights(late, model)


async def test_a_delta_delivered_twice_changes_nothing(rig):
    model = build()
    for seed in range(2):
        await rig.publish(perturb(model, seed))
    async with Connection(rig.url, rig.run) as connection:
        latest = await VersionRegistry(connection).announce()
        assert await VersionRegistry(connection).announce(latest.model_copy(update={"version": 1})) == latest
    once = store.read(latest, store.Version())
    twice = once.tensors
    for name, change in delta.from_entries(load_file(rig.versions()[2] / "0000.safetensors")).items():
        if isinstance(change, delta.Patch):
            change.apply(twice[name])
    assert all(torch.equal(twice[name], weight) for name, weight in model.named_parameters())


async def assert_serves(rig, model, version):
    group = await rig.pipe.generate(ids(20), SAMPLING, min_version=version)
    [sample] = group.samples
    assert group.version == version
    assert sample.logprobs == pytest.approx(oracle(model, ids(20), sample.token_ids), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, {"lora_A", "lora_B"}),
        ({"modules_to_save": ["model.norm"]}, {"lora_A", "lora_B", "norm"}),
        ({"use_dora": True}, {"k_proj", "v_proj"}),
    ],
)
@pytest.mark.slow
async def test_lora_sends_only_what_it_changes(tiny, rig, options, sent):
    model = lora(build(), target_modules=["k_proj", "v_proj"], **options)
    async with rig.worker(tiny()):
        await rig.publish(model)
        await assert_serves(rig, model, await rig.publish(train(model, seed=1)))
    shards = rig.folder.glob("*/v00000002-*/*.safetensors")
    assert {name.split(".")[-2] for shard in shards for name in load_file(shard)} == sent


@pytest.mark.slow
async def test_workers_serve_an_adapter_on_the_trainers_base_whatever_they_held(tiny, rig):
    def stored():
        return sorted(
            (int(path.name[1:9]), path.name.endswith("-adapter")) for path in rig.folder.glob("*/v*")
        )

    model = lora(perturb(build(), 0, share=0.5))  # not the base that workers load
    full = perturb(build(), 1, share=0.5)
    async with rig.worker(tiny()):
        for policy in model, full, model:
            await assert_serves(rig, policy, await rig.publish(policy))
        model.get_decoder().norm.weight.data *= 2
        await assert_serves(rig, model, await rig.publish(model))
    for seed in range(4):  # more than `full_every`
        await rig.publish(train(model, seed))
    rig.publisher.close()
    rig.publisher = Publisher(rig.folder, rig.url, rig.run)
    await rig.publish(train(model))
    assert stored() == [(3, False), (4, False), (8, True), (9, True)]
    async with rig.worker(tiny()):
        await assert_serves(rig, model, 9)


@pytest.mark.slow
async def test_bfloat16_workers_serve_the_whole_of_a_small_lora_update(tiny, rig):
    torch.manual_seed(0)
    model = get_peft_model(rounded(build()), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokens = torch.randint(5, 13, (64, 128))  # few kinds, so that one step's shift stands out from the noise
    engine = NativeEngine(ModelRunner(tiny(), "cpu", "bfloat16", cache_gib=0.05))

    def trainer_logprobs():
        return model(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).flatten()

    async def both_logprobs():
        await rig.pipe.generate([5], SAMPLING, min_version=await rig.publish(model))
        scores = await asyncio.gather(*(engine.score_prompt(ModelInput(row), 0) for row in tokens.tolist()))
        return trainer_logprobs().detach(), torch.tensor([one.logprobs for one in scores]).flatten()

    async with serving(rig.url, rig.run, lambda connection: Generate(engine, connection)):
        await rig.pipe.generate([5], SAMPLING)
        before = await both_logprobs()
        trainer_logprobs().sum().neg().backward()
        torch.optim.Adam(model.parameters(), lr=1e-5).step()
        after = await both_logprobs()
    trained, served = (new - old for old, new in zip(before, after, strict=True))
    assert served @ trained / (trained @ trained) == pytest.approx(1, abs=0.05)


async def test_a_worker_serves_lora_on_all_experts_and_never_hears_of_prompt_tuning(tiny, rig):
    prompt_tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(build("mixtral"), config)
    async with rig.worker(tiny("mixtral")):
        with pytest.raises(BadWeights, match="PROMPT_TUNING"):
            await rig.publish(get_peft_model(build("mixtral"), prompt_tuning))
        assert await rig.publish(model) == 1
        [sample] = (await rig.pipe.generate(ids(20), SAMPLING, min_version=1)).samples
    assert sample.logprobs == pytest.approx(oracle(model, ids(20), sample.token_ids), abs=1e-3)


async def test_publishing_does_not_wait_for_the_store(rig, monkeypatch):
    model = build()
    gate = threading.Event()
    write = store.WeightStore.write
    monkeypatch.setattr(store.WeightStore, "write", lambda *arguments: gate.wait() and write(*arguments))
    assert [rig.publisher.publish(perturb(model, seed)) for seed in range(3)] == [1, 2, 3]
    async with Connection(rig.url, rig.run) as connection:
        assert await VersionRegistry(connection).announce() is None
    gate.set()
    rig.publisher.wait()
    assert list(rig.versions()) == [1, 3]


@pytest.mark.expect_log("version 1 was not published")
async def test_a_store_that_cannot_be_written_is_an_error(rig):
    (rig.folder / rig.run).parent.mkdir()
    (rig.folder / rig.run).write_text("a file")
    with pytest.raises(PipelineError, match="not written"):
        await rig.publish(build())


async def test_a_version_that_never_comes_fails_the_job(tiny, rig, monkeypatch):
    monkeypatch.setattr(watcher, "VERSION_TIMEOUT", 0.1)
    async with rig.worker(tiny()):
        with pytest.raises(VersionUnavailable, match="not published"):
            await rig.pipe.generate([5], SAMPLING, min_version=7)


@pytest.mark.slow
async def test_the_command_publishes_an_adapter_folder(tiny, rig, tmp_path):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(plain(tiny())), config)
    model.save_pretrained(tmp_path / "adapter")
    flags = "--store", rig.folder, "--redis", rig.url, "--run", rig.run
    assert (await asyncio.to_thread(rollstream, "publish", tmp_path / "adapter", *flags)).stdout == "1\n"
    async with rig.worker(tiny()):
        [sample] = (await rig.pipe.generate(ids(20), SAMPLING, min_version=1)).samples
    assert sample.logprobs == pytest.approx(oracle(model, ids(20), sample.token_ids), abs=1e-3)


@pytest.mark.slow
async def test_the_command_converts_checkpoint_names_and_sends_a_delta(tiny, rig, tmp_path):
    def publish(folder):
        flags = "--store", rig.folder, "--redis", rig.url, "--run", rig.run
        return asyncio.to_thread(rollstream, "publish", folder, *flags)

    model = build("mixtral")
    await rig.publish(model)
    rig.publisher.close()
    folder = save(perturb(model, 0), tmp_path / "good")
    assert (await publish(folder)).stdout == "2\n"
    assert json.loads((rig.versions()[2] / "manifest.json").read_text())["depth"] == 1
    async with rig.worker(tiny("mixtral")) as engine:
        await rig.pipe.generate([5], SAMPLING)
        assert holds_weights(engine, model)
    shard = next(Path(shutil.copytree(folder, tmp_path / "bad")).glob("*.safetensors"))
    save_file({f"wrong.{name}": weight for name, weight in load_file(shard).items()}, shard)
    refused = await publish(shard.parent)
    assert refused.returncode == 2
    assert len(refused.stderr.splitlines()) == 1
    assert list(rig.versions()) == [1, 2]


@pytest.mark.slow
async def test_s3_is_a_store_and_a_mistyped_bucket_is_refused(tiny, rig, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    mock = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    mock.start()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    endpoint = f"http://127.0.0.1:{mock.get_host_and_port()[1]}"
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "test", "secret": "test", "endpoint_url": endpoint})
    try:
        fsspec.filesystem("s3").mkdir("weights")
        with pytest.raises(InvalidRequest, match="the bucket 'wieghts' does not exist"):
            Publisher("s3://wieghts/policy", rig.url, rig.run)
        assert fsspec.filesystem("s3").ls("", refresh=True) == ["weights"]
        model = build()
        with Publisher("s3://weights/policy", rig.url, rig.run, full_every=2) as publisher:
            for seed in range(4):
                publisher.publish(perturb(model, seed))
                publisher.wait()
        assert len(fsspec.filesystem("s3").ls(f"weights/policy/{rig.run}", refresh=True)) == 2
        async with rig.worker(tiny()) as engine:
            assert (await rig.pipe.generate([5], SAMPLING)).version == 4
            assert holds_weights(engine, model)
    finally:
        mock.stop()


async def test_half_precision_workers_get_their_own_dtype(tiny, rig):
    engine = NativeEngine(ModelRunner(tiny(), "cpu", "bfloat16", cache_gib=0.05))
    model = perturb(build(), 0)
    async with serving(rig.url, rig.run, lambda connection: Generate(engine, connection)):
        await rig.pipe.generate([5], SAMPLING)
        await rig.pipe.generate([5], SAMPLING, min_version=await rig.publish(model))
    published = load_file(rig.versions()[1] / "0000.safetensors")
    assert {tensor.dtype for tensor in published.values()} == {torch.bfloat16}
    assert holds_weights(engine, model.bfloat16())
