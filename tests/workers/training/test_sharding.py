"""Several ranks train, save and resume as one does. Under torchrun, this module is one of those ranks."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from pipeline import Group, InvalidRequest, PipelineError, Sample
from pipeline.runtime.child import free_port
from tests.support.image_groups import BLUE, RED, image_group, text
from tests.support.models import build, ids, oracle, save
from tests.support.policies import checkpoint_state, new_policy
from tests.support.vision import processor_of, tiny_vlm
from tests.support.wrappers import build_wrapper
from workers import completion_logprobs, to_tensors
from workers.training import checkpoint
from workers.training.folder import Folder
from workers.training.ranks import Ranks, deal
from workers.training.update import update

RELEASED = Path(__file__).parents[2] / "fixtures/860be24/train"
TWO_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "dense": lambda: build("qwen3", tie_word_embeddings=True, **TWO_LAYERS),
    "moe": lambda: build(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, **TWO_LAYERS
    ),
    "hybrid": lambda: build(
        "qwen3_5_moe_text", layer_types=["linear_attention", "full_attention"], **TWO_LAYERS
    ),
    "wrapper": lambda: build_wrapper("llava_next"),
}
VLMS = {"frozen towers": "gemma3", "trained towers": "qwen3_vl"}
# The model, the rank of its adapter, and the sizes of tensor and expert parallelism.
CASES = [
    *[(model, 0, tp, 1) for model in ("dense", "moe", "hybrid") for tp in (1, 2)],
    ("moe", 0, 1, 2),
    ("moe", 0, 2, 2),
    ("hybrid", 0, 1, 2),
    ("wrapper", 0, 1, 1),
    ("dense", 1, 1, 1),  # one rank's shard of a matrix is empty
    ("moe", 4, 1, 2),
    ("hybrid", 2, 1, 1),
    ("frozen towers", 2, 1, 1),
    ("trained towers", 0, 1, 1),
    ("trained towers", 0, 2, 1),
]
# The samples' lengths in each group. In the second step, a rank has nothing to do.
STEPS = {1: [[3, 30, 1, 12], [2, 4], [9, 20, 5]], 2: [[7, 25, 16]]}


def make_group(lengths):
    samples = [
        Sample(token_ids=ids(length, seed=length), logprobs=[-6.0] * length, reward=index)
        for index, length in enumerate(lengths)
    ]
    return Group(id=str(lengths), prompt_ids=ids(5), samples=samples)


def make_groups(model, step):
    """A vision-language model has an image in its shortest group, which goes to the second of two ranks."""
    groups = [make_group(lengths) for lengths in STEPS[step]]
    if Path(model).name in VLMS:
        shown = image_group(model, [text(1), RED if step == 1 else BLUE, text(1)], [text(2)], [text(3, 1)])
        return [groups[0], shown] if step == 1 else [shown]
    return groups


def policy_of(root, case, ranks=None, **options):
    trains = case[0] == "trained towers"
    return new_policy(root / case[0], ranks, lora_rank=case[1], train_towers=trains, **options)


def train(policy, step, out):
    """Take a step on groups that all come to the first rank, and save it with some of its metrics."""
    groups = make_groups(policy.settings.model, step) if policy.ranks.first else []
    metrics = update(policy, groups, 5e-5)
    choices = {name: metrics[name] for name in ("grad_norm", "entropy", "tokens")}
    state = checkpoint_state(step).model_copy(update={"choices": choices})
    Folder(out).save(state, policy, keep=1)


def train_both_steps(root, case, ranks):
    """The first step is from the model, and the second from a single rank's checkpoint of the first."""
    for step in STEPS:
        resume = Folder(out_of(root, single(case), 1, 1)) if step > 1 else None
        policy = policy_of(root, case, ranks, resume=resume, micro_batch_tokens=32)
        train(policy, step, out_of(root, case, ranks.count, step))


def single(case):
    return *case[:2], 1, 1


def out_of(root, case, count, step):
    return root / "-".join(map(str, (*case, count, step)))


def run_rank(root, cases):
    checkpoint._FILE_BYTES = 100_000
    for case in cases:
        train_both_steps(root, case, Ranks(tp=case[2], ep=case[3]))

    ranks = Ranks()
    groups = ranks.balance([make_group([50]), make_group([40])] if ranks.first else [make_group([20])])
    assert ranks.gather([group.id for group in groups]) == [["[50]"], ["[40]", "[20]"]]

    vlm = tiny_vlm("llava")
    batch = to_tensors([image_group(vlm, [RED, text(1)], [text(2)])], processor=processor_of(vlm))
    with pytest.raises(InvalidRequest, match="takes no images under FSDP"):
        completion_logprobs(new_policy(vlm, ranks).model, batch)

    policy = new_policy(RELEASED / "step-1", ranks, resume=Folder(RELEASED))
    Folder(root / "released").save(checkpoint_state(), policy, keep=1)

    policy, folder = new_policy(root / "dense", ranks), Folder(root / "full")
    folder.save(checkpoint_state(1), policy, keep=1)
    full = OSError(errno.ENOSPC, "No space left on device")
    for writer in "workers.training.checkpoint.save_file", "safetensors.torch.save":
        with mock.patch(writer, side_effect=full) if ranks.rank == 1 else mock.MagicMock():
            try:
                folder.save(checkpoint_state(2), policy, keep=1)
            except PipelineError as error:
                (root / f"error {ranks.rank} {writer}").write_text(str(error))
    ranks.close()


def launch(root, cases, count):
    for name in {case[0] for case in cases}:
        if name in VLMS:
            shutil.copytree(tiny_vlm(VLMS[name]), root / name)
        else:
            save(MODELS[name](), root / name)
    for case in set(map(single, cases)):
        train_both_steps(root, case, Ranks())
    torchrun = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = [*torchrun, *address, "-m", __name__, root, json.dumps(cases)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return launch(tmp_path_factory.mktemp("ranks"), CASES, 2)


def stored(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def assert_as_one_rank(root, case, count):
    for step in STEPS:
        one, many = Folder(out_of(root, single(case), 1, step)), Folder(out_of(root, case, count, step))
        assert many.saved().choices == pytest.approx(one.saved().choices, rel=1e-4)
        torch.testing.assert_close(stored(many.checkpoint), stored(one.checkpoint), atol=1e-5, rtol=0)
        # Adam hides a gradient's scale from the weights, and its first moment does not.
        expected, resumed = (policy_of(root, case, resume=saved) for saved in (one, many))
        states = [list(policy.optimizer.state.values()) for policy in (resumed, expected)]
        torch.testing.assert_close(*states, atol=1e-7, rtol=1e-3)
        assert all(state["step"] == step for state in states[0])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "{}-lora{}-tp{}-ep{}".format(*case))
def test_two_ranks_give_one_ranks_weights_and_each_resumes_from_the_other(root, case):
    assert_as_one_rank(root, case, 2)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_checkpoint_of_two_ranks_has_the_models_own_names_and_loads(root, model):
    saved = out_of(root, (model, 0, 1, 1), 2, 1) / "checkpoint"
    before, after = stored(root / model), stored(saved)
    torch.testing.assert_close(after, before, atol=6e-5, rtol=0)
    assert max((after[name] - before[name]).abs().max() for name in before) > 4e-5
    auto = AutoModelForImageTextToText if model == "wrapper" else AutoModelForCausalLM
    assert not any(auto.from_pretrained(saved, output_loading_info=True)[1].values())


@pytest.mark.slow
def test_two_ranks_resume_the_optimizer_of_a_released_checkpoint(root):
    optimizer = new_policy(RELEASED / "step-1", resume=Folder(root / "released")).optimizer
    states = optimizer.state_dict()["state"].items()
    resumed = {f"{number}.{name}": tensor for number, state in states for name, tensor in state.items()}
    torch.testing.assert_close(resumed, load_file(RELEASED / "step-1/optimizer.state"), atol=0, rtol=0)


@pytest.mark.slow
def test_one_ranks_full_disk_fails_the_save_on_all_and_leaves_the_checkpoint(root):
    assert ["No space left" in file.read_text() for file in root.glob("error *")] == [True] * 4
    assert [path.name for path in (root / "full").glob("step*")] == ["step-1"]


@pytest.mark.slow
def test_an_optimizer_that_lacks_a_shard_is_refused(root):
    folder = Folder(root / "full")
    min(folder.checkpoint.glob("optimizer/*.safetensors")).unlink()
    with pytest.raises(InvalidRequest, match="damaged: it lacks all or part of"):
        new_policy(root / "dense", resume=folder)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_lora_checkpoint_is_an_adapter_that_loads(tiny, tmp_path, kind):
    policy = new_policy(tiny(kind), lora_rank=2)
    train(policy, 1, tmp_path)
    saved = tmp_path / "checkpoint"
    assert all(".lora_" in name and "lm_head" not in name for name in stored(saved))
    trained = oracle(policy.model, ids(4), ids(9))
    assert trained != pytest.approx(oracle(tiny(kind), ids(4), ids(9)), abs=1e-3)
    for model in AutoModelForCausalLM.from_pretrained(saved), new_policy(saved).model:
        assert oracle(model, ids(4), ids(9)) == pytest.approx(trained, abs=1e-4)
    for options in {"lora_rank": 0}, {"lora_rank": 4}, {"lora_rank": 2, "lora_alpha": 1}:
        with pytest.raises(InvalidRequest, match=r"has --lora-(rank 2|alpha 32)"):
            new_policy(tiny(kind), resume=Folder(tmp_path), **options)
    with pytest.raises(InvalidRequest, match="is an adapter"):
        new_policy(saved, lora_rank=2)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"tp": 3}, {}, "--trainer-tp 3 does not divide the number of ranks"),
        ({"ep": 8}, {}, "--trainer-ep 8 does not divide the number of ranks"),
        ({"tp": 4, "ep": 2}, {}, "not a multiple of --trainer-tp"),
        ({"tp": 4}, {}, "does not divide the model's num_key_value_heads"),
        ({"ep": 2}, {}, "--trainer-ep needs a mixture of experts"),
        ({"tp": 2}, {"lora_rank": 2}, "--lora-rank does not work with --trainer-tp"),
    ],
)
def test_bad_sizes_are_refused(tiny, monkeypatch, sizes, options, message):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    with pytest.raises(InvalidRequest, match=message):
        new_policy(tiny(), Ranks(**sizes), **options)


def test_groups_are_dealt_by_their_tokens():
    assert deal([[90, 50, 40], [], [10, 80]], 3) == [[(0, 0)], [(2, 0), (2, 1)], [(0, 1), (0, 2)]]


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), json.loads(sys.argv[2]))
