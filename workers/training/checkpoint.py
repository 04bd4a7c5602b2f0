"""Writes and reads a checkpoint's tensors. No rank holds more than its shards and one file of weights.

The weights are ordinary safetensors files, as `save_pretrained` would name them. The optimizer's state is in
torch's distributed format, with safetensors files too, since its default index is a pickle.
"""

import copy
import itertools
import json
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers.utils import VIDEO_PROCESSOR_NAME

from pipeline import PipelineError
from workers.model import internals
from workers.model.checkpoint import loading, wrappers
from workers.text.processor import find_file, processor_files
from workers.training.policy import Policy
from workers.weights.distributed import agree, together, whole

_FILE_BYTES = 2**27  # a file ends with the layer that takes it beyond this
_OPTIMIZER = "optimizer"


@torch.no_grad()
def save(policy: Policy, folder: Path) -> None:
    """Write the model or its adapter, the tokenizer, any processor and the optimizer. All ranks call it."""
    with together():
        (_save_adapter if policy.settings.lora_rank else _save_model)(policy, folder)
        if policy.ranks.first:
            policy.tokenizer.save_pretrained(folder)
            if wrappers.wrapper_class(policy.towers.config):
                _copy_processor(policy.towers.config, folder)
    state = {key: _in_one_block(tensor) for key, tensor in _optimizer_state(policy).items()}
    files = {key: number for number, keys in enumerate(_files(state), 1) for key in keys}
    writer = HuggingFaceStorageWriter(str(folder / _OPTIMIZER), files, save_distributed=True)
    _run(state_dict_saver.save, state, storage_writer=writer)


def _copy_processor(config: Any, folder: Path) -> None:
    """Copy a processor's files. Ours lacks the part for video, which `save_pretrained` would leave out."""
    source, files = processor_files(config)
    for file in filter(None, [*files, find_file(source, VIDEO_PROCESSOR_NAME)]):
        shutil.copyfile(file, folder / file.name)


def _stored_towers(policy: Policy) -> dict[str, Tensor]:
    """Return a wrapper's towers under their names in its files."""
    if not policy.settings.train_towers:
        return loading.stored_towers(policy.towers.config)
    wrapper = policy.towers.wrapper
    weights = {name: one.cpu() for name, one in wrapper.state_dict().items()}
    return internals.to_checkpoint_format(wrapper, weights)


def _save_adapter(policy: Policy, folder: Path) -> None:
    weights = {name.replace(".default.", "."): whole(one).cpu() for name, one in policy.parameters.items()}
    if policy.ranks.first:
        policy.model.peft_config["default"].save_pretrained(folder)
        _write(weights, folder / "adapter_model.safetensors")


def _save_model(policy: Policy, folder: Path) -> None:
    """Gather the weights a file at a time, for the ranks to write in turn. A wrapper gets its towers back."""
    model, ranks = policy.model, policy.ranks
    first_names: dict[Tensor, str] = {}  # a tied weight is kept once
    state = model.state_dict(keep_vars=True)
    if has_towers := wrappers.is_wrapper(model):  # they get a file of their own
        for name in wrappers.tower_weights(model):
            del state[name]
    files = _files({name: one for name, one in state.items() if first_names.setdefault(one, name) == name})
    count = len(files) + has_towers
    index: dict[str, str] = {}

    def write(weights: Mapping[str, Tensor], number: int) -> None:
        file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        _write(weights, folder / file)
        index.update(dict.fromkeys(weights, file))

    for start in range(0, len(files), ranks.count):
        mine = {}
        for writer, names in enumerate(files[start : start + ranks.count]):
            for name in names:
                if writer == ranks.rank:
                    mine[name] = whole(state[name]).cpu()
                else:
                    whole(state[name])
        if mine:
            write(internals.to_checkpoint_format(model, mine), start + ranks.rank)
    if has_towers and ranks.first:
        write(_stored_towers(policy), count - 1)
    weight_map = {name: file for part in agree(index) for name, file in part.items()}
    if ranks.first:
        if count > 1:
            text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
            (folder / "model.safetensors.index.json").write_text(text)
        config = copy.copy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)


def _write(weights: Mapping[str, Tensor], file: Path) -> None:
    save_file({name: one.contiguous() for name, one in weights.items()}, file, metadata={"format": "pt"})


def _files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Split the names into files. A layer stays whole, as its tensors may be stored as one."""
    files: list[list[str]] = []
    for _, names in itertools.groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        if not files or sum(tensors[name].nbytes for name in files[-1]) >= _FILE_BYTES:
            files.append([])
        files[-1] += names
    return files


@torch.no_grad()
def load_optimizer(policy: Policy, folder: Path) -> None:
    """Read this rank's shards of the optimizer's state, however many ranks wrote it. All must call it."""
    if (folder / "optimizer.state").exists():
        _load_unsharded(policy, folder / "optimizer.state")
        return
    state = _optimizer_state(policy)
    reader = HuggingFaceStorageReader(str(folder / _OPTIMIZER))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    for key, tensor in state.items():  # torch would not notice a shard that is missing
        if key not in stored or sum(chunk.sizes.numel() for chunk in stored[key].chunks) != tensor.numel():
            raise PipelineError(f"it lacks all or part of {key}")
    blocks = {key: _in_one_block(tensor) for key, tensor in state.items()}
    _run(state_dict_loader.load, blocks, storage_reader=reader)
    for key, tensor in state.items():
        if isinstance(tensor, DTensor) and isinstance(block := blocks[key], DTensor) and block is not tensor:
            tensor.copy_(block.redistribute(placements=tensor.placements))


def _load_unsharded(policy: Policy, file: Path) -> None:
    """Read the one file that earlier releases wrote, whose keys start with the parameter's number."""
    parameters = list(policy.parameters.values())
    with safe_open(file, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            number, name = key.split(".")
            target, tensor = policy.optimizer.state[parameters[int(number)]][name], stored.get_tensor(key)
            if isinstance(target, DTensor):
                tensor = distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
            target.copy_(tensor)


def _optimizer_state(policy: Policy) -> dict[str, Tensor]:
    """Return the optimizer's own tensors, under keys such as `model.norm.weight.exp_avg`."""
    return {
        f"{name}.{kind}": tensor if tensor.dim() else tensor.view(1)  # torch's reader cannot slice a scalar
        for name, parameter in policy.parameters.items()
        for kind, tensor in policy.optimizer.state[parameter].items()
    }


def _in_one_block(tensor: Tensor) -> Tensor:
    """Lay out a tensor so that each rank has one block of it, which is all that the format can describe."""
    if not isinstance(tensor, DTensor):
        return tensor
    placements: Any = tensor.placements
    blocks = tuple(Shard(one.dim) if hasattr(one, "split_factor") else one for one in placements)
    return tensor.redistribute(placements=blocks) if hasattr(placements[-1], "split_factor") else tensor


def _run(operation: Callable[..., Any], state: dict[str, Tensor], **options: Any) -> None:
    """Run torch's save or load, which raises on all ranks if one fails."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that a single process has no process group
            operation(state, **options)
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise PipelineError(f"rank {rank}: {cause}") from None
