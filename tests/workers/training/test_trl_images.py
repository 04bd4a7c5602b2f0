"""Images through the TRL adapter. The oracle is the logprobs that TRL computes for its loss."""

import asyncio
import copy
import io

import pytest
from PIL import Image

from pipeline import InvalidRequest
from tests.support.serving import serving
from tests.support.vision import picture, plain_vlm, processor_of, tiny_vlm
from workers import TrlRollouts
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

QUESTION = [{"role": "user", "content": "What is it?"}]
LONGER = [{"role": "user", "content": "And what is in these?"}]


def opened(seed, size=(64, 48)):
    return Image.open(io.BytesIO(picture(seed, size)))


def look() -> list:
    """Look closer."""
    return [{"type": "text", "text": "Here:"}, {"type": "image", "image": opened(9, (48, 80))}]


@pytest.fixture
def train(fake_url, run, tmp_path):
    """Trains two steps. Returns the trainer, and the inputs and the largest logprob gap of each batch."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Trainer(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            self.latest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return self.latest

        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
            gap = (self.latest[0] - inputs["sampling_per_token_logps"]).abs() * mask
            self.batches.append((inputs, gap.max().item()))
            return loss

    async def train(family, rows, *, settings=None, prepare=lambda _: None, length=6, **keywords):
        folder = tiny_vlm(family)
        processor = copy.deepcopy(processor_of(folder))
        vars(processor.image_processor).update(settings or {})
        processor.tokenizer.response_template = {"fields": {"content": {}}, "start_anchor": "assistant: "}
        config = GRPOConfig(
            tmp_path,
            max_steps=2,
            num_generations=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_completion_length=length,
            max_tool_calling_iterations=2,
            learning_rate=0.01,
            save_strategy="no",
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
        )

        def reward(completions, **_):
            return [float(index % 2) for index in range(len(completions))]

        def run_trainer():
            with TrlRollouts(tmp_path / "store", fake_url, run) as rollouts:
                model, dataset = copy.deepcopy(plain_vlm(folder)), Dataset.from_list(rows)
                trainer = Trainer(
                    model,
                    reward,
                    config,
                    dataset,
                    processing_class=processor,
                    rollout_func=rollouts,
                    **keywords,
                )
                trainer.batches = []
                prepare(trainer)
                trainer.train()
                return trainer

        engine = NativeEngine(ModelRunner(folder, "cpu", cache_gib=0.05))
        async with serving(fake_url, run, lambda connection: Generate(engine, connection)):
            return await asyncio.to_thread(run_trainer)

    return train


async def test_trl_has_the_workers_logprobs_also_after_it_trains_the_towers(train):
    rows = [
        {"prompt": QUESTION, "images": [opened(0)]},
        {"prompt": LONGER, "images": [opened(1), opened(2, 80)]},
    ]
    trainer = await train("gemma3", rows)
    assert len(trainer.batches) == 4
    assert max(gap for _, gap in trainer.batches) < 1e-3
    before = plain_vlm(tiny_vlm("gemma3")).state_dict()
    moved = [
        (weight - before[name]).abs().max()
        for name, weight in trainer.model.state_dict().items()
        if "vis" in name
    ]
    assert max(moved) > 0.005


async def test_the_trainers_sizing_is_used_and_no_placeholder_is_sampled(train):
    def favour_the_placeholder(trainer):
        head = trainer.model.get_output_embeddings().weight.data
        head[trainer.model.config.image_token_id] = head[:100].sum(0)

    translucent = opened(1)
    translucent.putalpha(100)
    rows = [{"prompt": QUESTION, "image": image} for image in (opened(0), translucent)]
    trainer = await train(
        "idefics3", rows, settings={"do_image_splitting": False}, prepare=favour_the_placeholder
    )
    for inputs, gap in trainer.batches:
        assert (inputs["prompt_ids"] == trainer.model.config.image_token_id).sum(1).tolist() == [4, 4]
        assert gap < 1e-3


async def test_a_tools_images_follow_those_of_the_prompt(train, monkeypatch):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    monkeypatch.setattr("trl.chat_template_utils.parse_response", lambda *_, **__: call)
    rows = [{"prompt": QUESTION, "image": opened(0)}, {"prompt": LONGER, "image": None}]

    def end_turns_early(trainer):
        trainer.eos_token_ids = list(range(130, 259))

    trainer = await train("qwen3_vl", rows, tools=[look], length=400, prepare=end_turns_early)
    assert (
        sorted(count for inputs, _ in trainer.batches for count in inputs["num_images"]) == [2] * 4 + [3] * 4
    )
    assert max(gap for _, gap in trainer.batches) < 1e-3


async def test_a_setting_that_workers_cannot_follow_is_refused(train):
    with pytest.raises(InvalidRequest, match="do_normalize"):
        await train("llava", [{"prompt": QUESTION, "image": opened(0)}] * 2, settings={"do_normalize": False})


async def test_an_image_that_trl_would_leave_out_is_refused(train, tmp_path):
    opened(0).save(tmp_path / "a.png")
    prompt = [{"role": "user", "content": [{"type": "image", "image": str(tmp_path / "a.png")}]}]
    with pytest.raises(InvalidRequest, match="put them in the column image or images"):
        await train("llava", [{"prompt": prompt}] * 2)
