"""Tools and environments through the TRL adapter. The oracle is TRL's own loop, on the same model."""

import asyncio
import math
import threading
from concurrent.futures import Future

import pytest

from pipeline import InvalidRequest
from tests.support.scripted_model import real_template, save_scripted
from tests.support.serving import serving
from workers import TrlRollouts
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate
from workers.training.trl import run_together

CALL = ["<tool_call>", '\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n', "</tool_call>"]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def subtract(a: int, b: int) -> int:
    """Subtract two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a - b


class Tally:
    def reset(self, start, **_):
        self.total = start
        return f" Start from {start}."

    async def add(self, a: int, b: int) -> int:
        """Add two numbers to the total.

        Args:
            a: The first.
            b: The second.
        """
        self.total += a + b
        if self.total > 15:
            raise OverflowError("too much")
        return self.total

    def get_reward(self):
        return float(self.total)


class Door:
    """Its tool gives content parts, or raises `error`."""

    total = 0
    error = None

    def reset(self, **_):
        pass

    def add(self, a: int, b: int) -> list:
        """Look around.

        Args:
            a: The first.
            b: The second.
        """
        if self.error:
            raise self.error
        return [{"type": "text", "text": "A red "}, {"type": "text", "text": "door."}]


def train_one_step(model, folder, max_completion_length, *, options=None, question="3 + 4?", **keywords):
    """Return what the trainer trained on, and what its reward function saw."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = {}

    def reward(completions, completion_ids, environments=(), **_):
        seen.update(completions=completions, ids=completion_ids, totals=[one.total for one in environments])
        return [float(index % 2) for index in range(len(completions))]

    class Trainer(GRPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            names = [name for name in ("prompt_ids", "completion_ids", "tool_mask") if name in inputs]
            seen["rows"] = sorted(zip(*(inputs[name].tolist() for name in names), strict=True))
            seen["metrics"] = [
                list(self._metrics["train"].get(f"tools/{name}_frequency", ()))
                for name in ("call", "failure")
            ]
            return super().compute_loss(model, inputs, *args, **kwargs)

    config = GRPOConfig(
        folder,
        max_steps=1,
        num_generations=2,
        per_device_train_batch_size=4,
        max_completion_length=max_completion_length,
        max_tool_calling_iterations=2,
        save_strategy="no",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        **(options or {}),
    )
    rows = [{"prompt": [{"role": "user", "content": question}], "start": start} for start in (0, 5)]
    Trainer(model, reward, config, Dataset.from_list(rows), **keywords).train()
    return seen


@pytest.fixture
def train_on_workers(fake_url, run, tmp_path):
    """Like `train_one_step`, through the adapter. `watch` gets each of its outputs, and the trainer."""

    async def train_on_workers(model, max_completion_length, watch=lambda *_: None, **keywords):
        def train():
            with TrlRollouts(tmp_path / "store", fake_url, run) as rollouts:

                def watched(prompts, trainer):
                    trainer._generate_single_turn = None  # every turn must come from the workers
                    output = rollouts(prompts, trainer)
                    watch(output, trainer)
                    return output

                return train_one_step(
                    model, tmp_path, max_completion_length, rollout_func=watched, **keywords
                )

        engine = NativeEngine(ModelRunner(model, "cpu", cache_gib=0.05))
        async with serving(fake_url, run, lambda connection: Generate(engine, connection)):
            return await asyncio.to_thread(train)

    return train_on_workers


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("template", "keywords", "max_completion_length", "num_turns"),
    [
        ("qwen2_5", {"tools": [add]}, 100, 2),  # ends at the length limit
        ("qwen3", {"environment_factory": Tally, "tools": [subtract]}, 400, 3),  # and at that of calls
        ("qwen3", {"tools": [subtract]}, 400, 3),  # there is no such tool
        ("qwen3_vl", {"environment_factory": Door}, 400, 3),
    ],
)
async def test_rollouts_equal_those_of_trls_own_loop(
    train_on_workers, tmp_path, template, keywords, max_completion_length, num_turns
):
    model = save_scripted(tmp_path / "model", CALL, real_template(template))
    outputs = []
    seen = await train_on_workers(
        model, max_completion_length, lambda output, _: outputs.append(output), **keywords
    )
    assert seen == train_one_step(model, tmp_path, max_completion_length, **keywords)
    [output] = outputs
    assert [sum(mask) for mask in output["env_mask"]] == [num_turns * (len(CALL) + 1)] * 4
    assert list(map(len, output["logprobs"])) == list(map(len, output["completion_ids"]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_a_base_model_stops_where_its_template_ends_a_turn(train_on_workers, tmp_path):
    script = ["Seven.", "<|im_end|>", "And more."]
    model = save_scripted(tmp_path / "model", script, real_template("qwen2_5"), eos="<|endoftext|>")
    seen = await train_on_workers(model, 10)
    assert seen == train_one_step(model, tmp_path, 10)
    assert list(map(len, seen["ids"])) == [2] * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_the_importance_correction_weighs_the_gradient(train_on_workers, tiny):
    async def gradient_norm(**options):
        trainers = []

        def double_first_probability(output, trainer):
            trainers.append(trainer)
            output["logprobs"] = [[first + math.log(2), *rest] for first, *rest in output["logprobs"]]

        options |= {"logging_steps": 1, "top_k": 20, "temperature": 0.8}
        await train_on_workers(tiny(), 4, double_first_probability, options=options)
        return trainers[0].state.log_history[0]["grad_norm"]

    plain = await gradient_norm(vllm_importance_sampling_correction=False)
    assert plain > 0
    assert await gradient_norm() == pytest.approx(
        plain / 2, rel=1e-3
    )  # so the seed gave the same samples, too
    assert await gradient_norm(vllm_importance_sampling_clip_min=0.6) == 0
    assert await gradient_norm(vllm_importance_sampling_correction=False, seed=1) != pytest.approx(plain)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_weights_by_token_divide_by_the_probability_that_was_sampled_with(train_on_workers, tiny):
    outputs = []
    options = {"min_p": 1.0, "repetition_penalty": 1.2, "vllm_importance_sampling_mode": "token_truncate"}
    await train_on_workers(tiny(), 4, lambda output, _: outputs.append(output), options=options)
    logprobs = [logprob for row in outputs[0]["logprobs"] for logprob in row]
    assert max(map(abs, logprobs)) < 1e-5  # only the likeliest token was left


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_a_huge_result_ends_its_rollout_unencoded(train_on_workers, tmp_path, monkeypatch):
    model = save_scripted(tmp_path / "model", CALL, real_template("qwen2_5"))
    monkeypatch.setattr(Door, "error", ValueError("dark " * 800_000))
    monkeypatch.delattr("trl.GRPOTrainer._get_tool_suffix_ids")
    seen = await train_on_workers(model, 400, environment_factory=Door)
    assert list(map(len, seen["ids"])) == [len(CALL) + 1] * 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
async def test_an_outage_in_a_tool_is_not_trained_on(train_on_workers, tmp_path, monkeypatch):
    model = save_scripted(tmp_path / "model", CALL, real_template("qwen2_5"))
    monkeypatch.setattr(Door, "error", ConnectionError("away"))
    with pytest.raises(ConnectionError) as raised:
        await train_on_workers(model, 400, environment_factory=Door)
    assert raised.value is Door.error


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("keywords", "name"),
    [
        ({"options": {"min_p": 0.1}}, "min_p"),
        ({"options": {"repetition_penalty": 1.1}}, "repetition_penalty"),
        ({"options": {"generation_kwargs": {"num_beams": 2}}}, "generation_kwargs"),
        ({"options": {"vllm_structured_outputs_regex": "a+"}}, "vllm_structured_outputs_regex"),
        ({"options": {"vllm_max_model_length": 64}}, "vllm_max_model_length"),
        ({"options": {"temperature": 0.0}}, "temperature"),
        ({"options": {"loss_type": "vespo"}}, "vllm_importance_sampling_mode"),
        (
            {"question": [{"type": "image", "text": None}, {"type": "text", "text": "What?"}]},
            "images: 0 given",
        ),
    ],
)
def test_what_workers_cannot_follow_is_refused_by_name(tiny, fake_url, run, tmp_path, keywords, name):
    with (
        TrlRollouts(tmp_path / "store", fake_url, run) as rollouts,
        pytest.raises(InvalidRequest, match=name),
    ):
        train_one_step(tiny(), tmp_path, 4, rollout_func=rollouts, **keywords)


def test_rollouts_run_on_the_callers_thread_and_do_not_wait_for_each_other():
    slow = Future()
    threads = []

    def waits():
        yield slow
        threads.append(threading.current_thread())

    def goes_on():
        yield (first := _later())
        first.result()
        threading.Thread(target=slow.set_result, args=[None]).start()

    run_together([waits(), goes_on()])
    assert threads == [threading.current_thread()]


def test_a_failed_rollout_cancels_the_others():
    pending = Future()

    def fails():
        yield _later()
        raise KeyError("failed")

    with pytest.raises(KeyError):
        run_together([(future for future in [pending]), fails()])
    assert pending.cancelled()


def _later():
    future = Future()
    threading.Thread(target=future.set_result, args=[None]).start()
    return future
