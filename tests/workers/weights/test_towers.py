"""A worker encodes images with the towers that the trainer has, or refuses them."""

import asyncio
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from pipeline import InvalidRequest, Pipeline, Sampling
from pipeline.protocol.errors import BadWeights, ImagesRefused
from tests.support.processes import until
from tests.support.serving import Scripted, joined, serving
from tests.support.vision import oracle_logprobs, picture, tiny_vlm
from tests.support.wrappers import perturb, save_adapter
from workers import Publisher, SplitClient
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import EngineRequest, ModelInput
from workers.engine.remote.engine import RemoteEngine
from workers.engine.remote.server import Launch, Server
from workers.engine.transformers import TransformersEngine
from workers.model.checkpoint import architecture, loading, wrappers
from workers.model.checkpoint.towers import Towers
from workers.model.lora import Lora
from workers.roles.generate import Generate
from workers.text.protocol import ImageSpan
from workers.weights.layout import Layout
from workers.weights.saved import read_checkpoint

PICTURE = picture()
CHAT = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": "Hm?"}]}]
SAMPLING = Sampling(max_tokens=4, ignore_eos=True)


def trainer(family="llava"):
    return AutoModelForImageTextToText.from_pretrained(tiny_vlm(family), dtype=torch.float32).eval()


def saved(model, folder):
    """Save a model beside its processor."""
    shutil.copytree(model.name_or_path, folder, dirs_exist_ok=True)
    model.save_pretrained(folder)
    return str(folder)


@asynccontextmanager
async def worker(name, url, run):
    engine = NativeEngine(ModelRunner(str(name), "cpu", cache_gib=0.05))
    async with serving(url, run, lambda link: Generate(engine, link)), Pipeline(url, run) as pipe:
        await joined(url, run, 1)
        yield pipe


async def assert_sees_as(pipe, model, version=0):
    group = await pipe.generate(CHAT, SAMPLING, min_version=version)
    [sample] = group.samples
    expected = oracle_logprobs(model, group.prompt_ids, sample.token_ids, [PICTURE])
    assert sample.logprobs == pytest.approx(expected, abs=1e-4)


async def publish(publisher, weights):
    version = await asyncio.to_thread(publisher.publish, weights)
    await asyncio.to_thread(publisher.wait)
    return version


def stored_towers(store, version):
    """Return the names of the tower weights in a version's own files."""
    files = Path(store).glob(f"*/v{version:08d}-*/*.safetensors")
    return {name for file in files for name in load_file(file) if "vision" in name or "projector" in name}


@pytest.mark.slow
async def test_frozen_towers_stay_out_of_versions_and_trained_ones_reach_workers(any_url, run, tmp_path):
    model = trainer()
    with Publisher(tmp_path, any_url, run) as publisher:
        async with worker(model.name_or_path, any_url, run) as pipe:
            perturb(model.get_decoder())
            assert not stored_towers(tmp_path, await publish(publisher, model))

            await pipe.generate([5], SAMPLING, min_version=await publish(publisher, perturb(model)))
            perturb(model.model.multi_modal_projector)
            version = await publish(publisher, model)
            assert {name.split(".")[1] for name in stored_towers(tmp_path, version)} == {
                "multi_modal_projector"
            }
            await assert_sees_as(pipe, model, version)  # its first image

            perturb(model.model.vision_tower)  # nothing else changes, and the picture is cached
            await assert_sees_as(pipe, model, await publish(publisher, model))
            await assert_sees_as(pipe, trainer(), await publish(publisher, trainer()))


@pytest.mark.slow
async def test_a_trainer_without_towers_has_those_of_its_checkpoint(any_url, run, tmp_path):
    model, store = perturb(trainer()), tmp_path / "store"
    checkpoint = saved(model, tmp_path / "checkpoint")
    language_model = loading.load(architecture.load_config(checkpoint), torch.float32)
    with Publisher(store, any_url, run) as publisher:
        async with worker(checkpoint, any_url, run) as pipe:
            version = await publish(publisher, language_model)
            assert not stored_towers(store, version)
            await assert_sees_as(pipe, model, version)
        async with worker(tiny_vlm("llava"), any_url, run) as pipe:  # it joins late, with other towers
            await pipe.generate([5], SAMPLING, min_version=version)
            with pytest.raises(InvalidRequest, match="the policy's towers are not those of"):
                await pipe.generate(CHAT, SAMPLING)
            version = await publish(publisher, language_model)
            await assert_sees_as(pipe, model, version)
        async with worker(tiny_vlm("llava"), any_url, run) as pipe:
            await assert_sees_as(pipe, model, version)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("use_dora", [False, True], ids=["unmerged", "merged"])
async def test_an_adapter_of_the_towers_is_served_and_published(use_dora, any_url, run, tmp_path):
    base, folder, store = tiny_vlm("gemma3"), tmp_path / "adapter", tmp_path / "store"
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "fc2"], use_dora=use_dora)
    adapted = save_adapter(trainer("gemma3"), base, config, folder)
    with Publisher(store, any_url, run) as publisher:
        async with worker(folder, any_url, run) as pipe:
            await assert_sees_as(pipe, adapted)
            await assert_sees_as(pipe, trainer("gemma3"), await publish(publisher, trainer("gemma3")))
        async with worker(base, any_url, run) as pipe:
            version = await publish(publisher, perturb(adapted, 2))
            assert all("lora" in name for name in stored_towers(store, version)) != use_dora
            await assert_sees_as(pipe, adapted, version)


@pytest.mark.slow
async def test_a_checkpoint_is_published_with_its_towers(any_url, run, tmp_path):
    model = perturb(trainer("qwen2_5_vl"))
    with Publisher(tmp_path / "store", any_url, run) as publisher:
        version = await publish(publisher, read_checkpoint(saved(model, tmp_path / "first")))
        async with worker(model.name_or_path, any_url, run) as pipe:
            await assert_sees_as(pipe, model, version)
            files = load_file(Path(saved(perturb(model, 2), tmp_path / "second"), "model.safetensors"))
            await assert_sees_as(pipe, model, await publish(publisher, files))


def test_towers_that_do_not_fit_are_refused():
    layout = Layout.of(loading.load(architecture.load_config(tiny_vlm("llava")), torch.float32))
    towers = wrappers.tower_weights(trainer())
    older = {
        name.replace("model.vision_tower.", "vision_tower.vision_model."): one for name, one in towers.items()
    }
    assert layout.fit_towers(older).keys() == towers.keys()
    name = "model.multi_modal_projector.linear_1"
    for update, error in [
        ({f"{name}.bias": towers[f"{name}.bias"]}, "lacks"),
        (towers | {f"{name}.bias": torch.zeros(1)}, "has the shape"),
        (towers | {f"{name}.gate": torch.zeros(1)}, "no weight named"),
    ]:
        with pytest.raises(BadWeights, match=error):
            layout.fit_towers(update)
    with pytest.raises(BadWeights, match="no such linear layer"):
        layout.fit_tower_adapter({name: Lora(torch.ones(1, 3), torch.ones(3, 1))})


def test_a_checkpoint_that_has_changed_or_lacks_its_towers_takes_no_images(tmp_path):
    model = trainer()
    config = architecture.load_config(saved(model, tmp_path))
    towers = Towers(config, torch.float32, torch.device("cpu"))
    wrappers.keep_language_model(model)
    saved(model, tmp_path)
    with pytest.raises(ImagesRefused, match="have changed since"):
        towers.load()
    with pytest.raises(ImagesRefused, match="takes no images: it lacks"):
        Towers(config, torch.float32, torch.device("cpu")).load()


@pytest.mark.parametrize("name", ["vllm", "sglang", "the transformers engine"])
async def test_another_engine_refuses_images_by_name(name):
    folder, image = tiny_vlm("llava"), ImageSpan(b"key", 1, 2, PICTURE)
    if name in ("vllm", "sglang"):  # no server is launched until the engine runs
        engine = RemoteEngine(
            folder, Server(name, Launch(folder, "cpu", "float32", None, ""), None, None, 1, 1)
        )
    else:
        engine = TransformersEngine(folder, "cpu")
    prompt = ModelInput([5, 6, 7], (image,))
    for call in (
        lambda: anext(engine.generate(EngineRequest(prompt, SAMPLING, {0: []}))),
        lambda: engine.score_prompt(prompt, 0),
        lambda: engine.score(ModelInput([5]), [[6, 7]], Sampling(), [(image,)]),
    ):
        with pytest.raises(ImagesRefused, match=f"{name} takes no images; use the native engine"):
            await asyncio.wait_for(call(), 10)


async def test_split_decode_refuses_images_by_name(any_url, run):
    async with SplitClient(tiny_vlm("llava"), 1, any_url, run) as client:
        with pytest.raises(InvalidRequest, match="split decode takes no images"):
            await client.generate(CHAT)


class Blind(Scripted):
    async def handle(self, job, context):
        if job.image_hashes:
            self.begun.append(job.id)
            raise ImagesRefused("no images")
        return await super().handle(job, context)


@pytest.mark.slow
async def test_images_wait_for_the_one_worker_that_takes_them(any_url, run):
    """However many healthy workers refuse them first."""
    blind, sighted = [Blind(slots=1) for _ in range(6)], Scripted(slots=0)
    async with serving(any_url, run, sighted, *blind), Pipeline(any_url, run) as pipe:
        while not all(role.begun for role in blind):  # each shows that it is healthy
            await asyncio.gather(*(pipe.generate([5], meta={"seconds": 0.1}) for _ in blind))
        job = asyncio.create_task(pipe.generate(CHAT, id="image"))
        await until(lambda: job.done() or all("image" in role.begun for role in blind))
        sighted.slots = 1
        assert (await job).samples
