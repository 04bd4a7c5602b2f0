"""Training on images gives the logprobs and the gradient of the wrapper's own pass."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

from pipeline import InvalidRequest
from tests.support.commands import COMMANDS
from tests.support.gradients import distance, take_gradient
from tests.support.image_groups import BLUE, RED, TALL, image_group, mixed_groups, text
from tests.support.policies import checkpoint_state, new_policy
from tests.support.training import task
from tests.support.vision import FAMILIES, oracle_logprobs, plain_vlm, processor_of, tiny_vlm
from workers import Recipe, completion_logprobs, policy_loss, to_tensors
from workers.model.checkpoint import loading, wrappers
from workers.training import logprobs, packing, towers
from workers.training.folder import Folder
from workers.training.ranks import Ranks
from workers.training.tasks import parse_tasks
from workers.training.update import update

RECIPE = Recipe(beta=0)


def own_logprobs(model, batch):
    """Return the column of logprobs from the call that the docs show."""
    logits = model(
        input_ids=batch.input_ids, attention_mask=batch.attention_mask, **batch.model_inputs
    ).logits
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(chosen, (1, 0)) * batch.completion_mask


def gradients(model):
    """Take a model's gradient, as one vector for its towers and one for the rest."""
    of_towers = set(wrappers.tower_weights(model).values())
    parts = {True: [torch.zeros(1)], False: []}
    for _, one in sorted(model.named_parameters()):
        parts[one in of_towers].append((torch.zeros_like(one) if one.grad is None else one.grad).flatten())
    model.zero_grad()
    return torch.cat(parts[True]), torch.cat(parts[False])


def updated(policy, groups, monkeypatch):
    """Run an update, but for the optimizer's step. Returns its metrics, and how many images were encoded."""
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(policy, "step", lambda _: 1.0)
        encode = towers.encode_image
        patch.setattr(towers, "encode_image", lambda *args: calls.append(args) or encode(*args))
        return update(policy, groups, 0), len(calls)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_to_train_gives_the_wrappers_own_logprobs_and_gradient(family, monkeypatch):
    monkeypatch.setattr(packing, "QUERY_BLOCK", 20)  # so that a block ends inside an image
    folder = tiny_vlm(family)
    groups, model = mixed_groups(folder), copy.deepcopy(plain_vlm(folder))
    batch = to_tensors(groups, processor=processor_of(folder)).to("cpu")
    own = own_logprobs(model, batch)
    assert (own - batch.old_logprobs).abs().max() < 1e-4
    policy_loss(own, batch, RECIPE).loss.backward()
    expected = gradients(model)

    model.train().activation_checkpointing_enable()
    policy_loss(completion_logprobs(model, batch), batch, RECIPE).loss.backward()
    assert max(map(distance, gradients(model), expected)) < 1e-4

    # Several passes share each image, and some recompute their layers.
    policy = new_policy(folder, beta=0, train_towers=True, micro_batch_tokens=64)
    assert logprobs.can_pack(policy.model)
    metrics, encodings = updated(policy, groups, monkeypatch)
    assert metrics["logprob_gap"] < 1e-4
    assert encodings == 3 * 2  # forward, and again for the gradient
    assert max(map(distance, gradients(policy.model), expected)) < 1e-4


@pytest.mark.slow
def test_padded_rows_and_a_full_cache_give_the_same_gradient(monkeypatch):
    groups = mixed_groups(tiny_vlm("qwen3_vl"))
    policy = new_policy(tiny_vlm("qwen3_vl"), beta=0, train_towers=True, micro_batch_tokens=128)
    updated(policy, groups, monkeypatch)
    expected = gradients(policy.model)
    monkeypatch.setattr(towers, "CACHE_BYTES", 0)
    logprobs._can_pack[policy.model] = False
    assert updated(policy, groups, monkeypatch)[1] > 3 * 2
    assert max(map(distance, gradients(policy.model), expected)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"train_towers": True}, {"lora_rank": 2}])
def test_autocast_gives_nearly_the_same_gradient(options, monkeypatch):
    monkeypatch.setattr(Ranks, "has_bfloat16", True)
    folder, found = tiny_vlm("qwen3_vl"), []
    group = image_group(folder, [text(2), RED, text(2)], [text(2)], [text(3, 1)])
    for dtype in torch.bfloat16, torch.float32:
        policy = new_policy(folder, served_dtype=dtype, beta=0, objective="cispo", **options)
        updated(policy, [group], monkeypatch)
        found.append(take_gradient(policy.model))
    assert 1e-3 < distance(*found) < 0.2


def test_frozen_towers_load_at_the_first_image_and_encode_it_once(monkeypatch):
    folder = tiny_vlm("llava")
    policy = new_policy(folder, beta=0, minibatches=2, micro_batch_tokens=8)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_towers", None)
        updated(policy, [image_group(folder, [text(3)], [text(2)], [text(3, 1)])], monkeypatch)
    groups = [image_group(folder, [text(3)], [text(2), RED, text(1)], [text(3, 1), RED, text(2)])] * 2
    steps = [updated(policy, groups, monkeypatch) for _ in range(2)]
    assert [encodings for _, encodings in steps] == [1, 0]
    assert max(metrics["logprob_gap"] for metrics, _ in steps) < 1e-4
    assert not wrappers.has_towers(policy.model)


@pytest.mark.slow
def test_an_adapters_reference_sees_the_images_too(monkeypatch):
    folder = tiny_vlm("qwen3_vl")
    groups, policy = mixed_groups(folder), new_policy(folder, lora_rank=2, beta=0.5)
    for parameter in policy.parameters.values():
        torch.nn.init.normal_(parameter, std=0.01)
    assert updated(policy, groups, monkeypatch)[0]["kl"] > 1e-3
    gradient = take_gradient(policy.model)

    for sample in (sample for group in groups for sample in group.samples):
        sample.ref_logprobs = sample.logprobs
    wrappers.attach_towers(policy.model.get_base_model(), policy.towers.wrapper)
    batch = to_tensors(groups, processor=processor_of(folder))
    policy_loss(own_logprobs(policy.model, batch), batch, Recipe(beta=0.5)).loss.backward()
    assert distance(gradient, take_gradient(policy.model)) < 1e-4


@pytest.mark.slow
@pytest.mark.expect_log("placeholder as text")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_sampled_placeholder_is_text(family, monkeypatch):
    folder = tiny_vlm(family)
    stray = [plain_vlm(folder).config.image_token_id] * 2
    groups = [
        image_group(folder, [text(2), RED, text(2)], [text(3), stray, text(2), BLUE, text(2)], [text(4, 1)]),
        image_group(folder, [text(4)], [stray, text(2)], [text(2)]),
    ]
    assert updated(new_policy(folder), groups, monkeypatch)[0]["logprob_gap"] < 1e-4
    batch = to_tensors(groups, processor=processor_of(folder))
    assert batch.completion_mask.sum(1).tolist() == [3, 4, 0, 2]
    assert (own_logprobs(plain_vlm(folder), batch) - batch.old_logprobs).abs().max() < 1e-4


def test_each_group_has_its_own_processor_kwargs(monkeypatch):
    folder = tiny_vlm("idefics3")
    groups = [
        image_group(folder, [text(2), TALL, text(2)], [text(2)], [text(3, 1)], processor_kwargs=settings)
        for settings in (None, {"do_image_splitting": False})
    ]
    batch = to_tensors(groups, processor=processor_of(folder))
    for column in own_logprobs(plain_vlm(folder), batch), completion_logprobs(plain_vlm(folder), batch):
        assert (column - batch.old_logprobs).abs().max() < 1e-4
    groups[0].processor_kwargs = groups[1].processor_kwargs
    with pytest.raises(InvalidRequest, match="gives other tokens for image 1"):
        to_tensors(groups, processor=processor_of(folder))


def test_what_would_train_blind_or_wrong_is_refused():
    folder = tiny_vlm("gemma3")
    plain, shown = (image_group(folder, [text(3)], parts) for parts in ([text(2)], [text(2), RED, text(2)]))
    assert to_tensors([plain]).model_inputs == {}
    with pytest.raises(InvalidRequest, match="has images; give `to_tensors` the model's `processor`"):
        to_tensors([plain, shown])
    with pytest.raises(InvalidRequest, match="packed=True takes no images"):
        to_tensors([shown], processor=processor_of(folder), packed=True)
    batch, model = to_tensors([shown], processor=processor_of(folder)), copy.copy(plain_vlm(folder))
    assert batch.position_ids is None
    logprobs._can_pack[model] = False
    with pytest.raises(InvalidRequest, match="attend both ways"):
        completion_logprobs(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2_5_vl", {"train_towers": True}), ("llava", {}), ("idefics3", {"lora_rank": 2})],
)
def test_a_checkpoint_is_a_whole_model_with_its_processor_and_resumes(family, options, tmp_path):
    folder, out = tiny_vlm(family), Folder(tmp_path)
    group = image_group(folder, [text(2), RED, text(2)], [text(2)], [text(3, 1)])
    policy = new_policy(folder, **options)
    update(policy, [group], 1e-3)
    out.save(checkpoint_state(), policy, keep=1)

    saved = AutoModelForImageTextToText.from_pretrained(out.checkpoint)
    before, after = (wrappers.tower_weights(model) for model in (plain_vlm(folder), saved))
    assert any(not after[name].equal(before[name]) for name in before) == ("train_towers" in options)
    for name in "processor_config.json", "preprocessor_config.json":
        assert (out.checkpoint / name).read_bytes() == Path(folder, name).read_bytes()
    saved.name_or_path = folder
    for sample in group.samples:
        sample.logprobs = oracle_logprobs(saved, group.prompt_ids, sample.token_ids, [RED])
    resumed = new_policy(folder, resume=out, **options)
    for one in policy, resumed:
        assert update(one, [group], 1e-3)["logprob_gap"] < 1e-4
    torch.testing.assert_close(resumed.parameters, policy.parameters)


def test_a_task_has_its_own_processor_kwargs():
    table = json.dumps({"name": "a", "input": "a.jsonl", "processor_kwargs": {"max_pixels": 4096}})
    [parsed] = parse_tasks([table], task(), (), starts_workers=True)
    assert parsed.chat_format.chat_options.processor_kwargs == {"max_pixels": 4096}


@pytest.mark.parametrize(
    ("is_vlm", "flags", "message"),
    [
        (False, ["--train-towers"], "--train-towers: .* is a text-only model"),
        (True, ["--train-towers", "--lora-rank=2"], "does not work with --lora-rank"),
        (False, [], "the prompts have images, and .* is a text-only model"),
        (True, ["--teacher={text}"], "the prompts have images, and .* is a text-only model"),
    ],
)
def test_train_refuses_before_any_worker_starts(is_vlm, flags, message, tiny, tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "in.jsonl").write_text('{"prompt": "What?", "image": "red.png"}\n')
    model = tiny_vlm("llava") if is_vlm else tiny()
    flags = [f"--model={model}", f"--out={tmp_path}", *(flag.format(text=tiny()) for flag in flags)]
    with pytest.raises(InvalidRequest, match=message):
        COMMANDS["train"].main(
            [str(tmp_path / "in.jsonl"), "--chat", "--reward=last_number", "--steps=1", *flags],
            standalone_mode=False,
        )
