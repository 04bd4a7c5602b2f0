"""The model that trains, with its optimizer: whole or sharded, and all weights or a LoRA adapter."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES
from transformers.distributed.tensor_parallel import TensorParallelLayer
from transformers.pytorch_utils import Conv1D

from pipeline import InvalidRequest
from pipeline.runtime.extras import require
from workers.model.checkpoint import architecture, loading, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.lora import is_linear
from workers.text.tokenizer import load_tokenizer
from workers.training.ranks import Ranks
from workers.training.settings import Settings
from workers.training.towers import TrainerTowers
from workers.weights.distributed import whole

_MAX_GRAD_NORM = 1.0


def load_model(source: str | Path, dtype: torch.dtype = torch.float32, distributed: Any = None) -> Any:
    """Load a model to train, with dropout off. An adapter is merged, and all weights train."""
    config = architecture.load_config(str(source))
    # The default attention leaves out a soft cap on its scores, which the workers apply.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    return loading.load(config, dtype, attention=attention, distributed=distributed).requires_grad_(True)


class Policy:
    """One rank's part of the model and of its optimizer. Gradients are summed over the ranks' groups.

    `source` is the settings' model, or a checkpoint of the run. Every rank must make the same calls.
    """

    def __init__(self, source: str | Path, ranks: Ranks, settings: Settings) -> None:
        self.ranks = ranks
        self.settings = settings
        # Whoever asks for float32 workers wants logprobs that agree closely, which autocast would spoil.
        self.autocast = ranks.has_bfloat16 and settings.served_dtype != torch.float32
        config = architecture.load_config(str(source))
        _check_lora(str(source), settings, ranks)
        self.tokenizer = load_tokenizer(config)

        distributed = self._distributed_config(config)
        if settings.lora_rank:
            base = load_model(settings.model, torch.bfloat16 if self.autocast else torch.float32, distributed)
            self.model = self._add_lora(base, AdapterFolder.find(str(source)))
        else:
            self.model = load_model(source, distributed=distributed)
        if not distributed:
            self.model.to(ranks.device)
        _sum_gradients(self.model)
        # Frozen towers stay out of the model, so they are neither loaded before an image nor published.
        trains = settings.train_towers
        towers_config = config if trains else architecture.load_config(settings.model)
        self.towers = TrainerTowers(towers_config, ranks, trains=trains, autocast=self.autocast)
        if trains:
            wrappers.attach_towers(self.model, self.towers.wrapper)

        self.parameters = {name: one for name, one in self.model.named_parameters() if one.requires_grad}
        by_mesh = defaultdict(list)  # one kernel cannot take tensors of several
        for parameter in self.parameters.values():
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        groups = [{"params": parameters} for parameters in by_mesh.values()]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        for parameter in self.parameters.values():  # now, so that a checkpoint has a place to be read into
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def step(self, learning_rate: float) -> float:
        """Clip the gradient, apply it unless it is not finite, and zero it. Returns its norm as it was."""
        groups = self.optimizer.param_groups
        gradients = ([one.grad for one in group["params"] if one.grad is not None] for group in groups)
        norm = math.hypot(*(float(whole(nn.utils.get_total_norm(some))) for some in gradients))
        if math.isfinite(norm):
            for group in groups:
                nn.utils.clip_grads_with_norm_(group["params"], _MAX_GRAD_NORM, torch.tensor(norm))
                group["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def is_finite(self) -> bool:
        """Whether all weights that train are finite, on all ranks."""
        shards = (one.to_local() if isinstance(one, DTensor) else one for one in self.parameters.values())
        return all(self.ranks.gather(all(shard.isfinite().all() for shard in shards)))

    def _distributed_config(self, config: Any) -> Any:
        ranks, text = self.ranks, config.get_text_config()
        if ranks.count == 1:
            return None
        if ranks.ep > 1 and not text.base_model_ep_plan:
            raise InvalidRequest("--trainer-ep needs a mixture of experts for which transformers has a plan")
        for name in "num_attention_heads", "num_key_value_heads":
            if (heads := getattr(text, name, None) or 0) % ranks.tp:
                raise InvalidRequest(f"--trainer-tp {ranks.tp} does not divide the model's {name}, {heads}")
        ALL_PARALLEL_STYLES.register("replicated_with_grad_allreduce", _SummedGradient())
        return DistributedConfig(
            fsdp_size=ranks.count // ranks.tp,
            tp_size=ranks.tp,
            ep_size=ranks.ep,
            fsdp_mixed_precision=self.autocast,
        )

    def _add_lora(self, base: Any, saved: AdapterFolder | None) -> Any:
        """Wrap the linear layers of the decoder in a float32 adapter: a new one, or the one that is saved."""
        peft, settings = require("peft", "lora"), self.settings
        layers = set(base.get_decoder().modules())
        linear = {name: one for name, one in base.named_modules() if one in layers and is_linear(one)}
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            target_modules=list(linear),
            fan_in_fan_out=any(isinstance(one, Conv1D) for one in linear.values()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            try:
                model = peft.get_peft_model(base, config)
            except ValueError as error:
                raise InvalidRequest(f"--lora-rank cannot adapt {settings.model}: {error}") from None
        if wrappers.is_wrapper(base):  # PEFT has shortened the names to endings, which the towers have too
            config.target_modules = set(linear)
        if Path(settings.model).is_dir():  # so that the checkpoint loads from any working directory
            config.base_model_name_or_path = str(Path(settings.model).absolute())
        if saved:
            stored = load_file(saved.weights_file())
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.detach().copy_(stored[name.replace(".default.", ".")])
        adapted = [base.get_submodule(name) for name in linear]
        for layer in adapted:
            layer.cast_input_dtype_enabled = not self.autocast  # it would keep a float32 copy of each input
        if self.ranks.count > 1:
            _shard_adapter(base, adapted)
        return model.eval()


class _Adapter(nn.ModuleList):
    """All of an adapter's matrices, as one unit for FSDP."""

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


def _shard_adapter(base: Any, layers: list[Any]) -> None:
    """Gather the adapter before a pass, and reduce its gradient after it, however often a layer runs."""
    matrices = _Adapter(matrix for layer in layers for matrix in (layer.lora_A, layer.lora_B))
    unit: Any = fully_shard(matrices, mesh=base.get_input_embeddings().weight.device_mesh)
    _sum_gradients(unit)
    base.register_forward_pre_hook(lambda *_: unit.unshard())
    # FSDP learns of the backward pass from a unit's output. As an input, it would end that pass at once.
    base.register_forward_hook(lambda _model, _inputs, output: unit(lambda: output))


def _sum_gradients(model: nn.Module) -> None:
    """Make FSDP sum, and not average: the loss has divided by the tokens of all ranks."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _check_lora(source: str, settings: Settings, ranks: Ranks) -> None:
    """Refuse LoRA where it cannot work, and a checkpoint that was trained with other LoRA settings."""
    if settings.lora_rank and ranks.tp > 1:
        raise InvalidRequest("--lora-rank does not work with --trainer-tp")
    if settings.lora_rank and AdapterFolder.find(settings.model):
        raise InvalidRequest(f"--lora-rank needs a whole model, and {settings.model} is an adapter; merge it")
    if source == settings.model:
        return
    saved = adapter.settings if (adapter := AdapterFolder.find(source)) else {"r": 0}
    for flag, key, value in ("rank", "r", settings.lora_rank), ("alpha", "lora_alpha", settings.lora_alpha):
        if saved.get(key, value) != value:
            raise InvalidRequest(f"{source} has --lora-{flag} {saved[key]}; keep it, or choose another --out")


class _SummedGradient(TensorParallelLayer):  # type: ignore[misc]
    """For a norm that sees only this rank's heads: sums each backward pass's gradient over the TP ranks.

    transformers sums the accumulated gradient, which counts earlier micro-batches several times.
    """

    def install_forward(self, module: nn.Module, mesh: Any, **_: Any) -> nn.Module:
        hooked: set[nn.Parameter] = set()

        def hook_parameters(module: nn.Module, _inputs: Any) -> None:  # loading and FSDP replace them
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad and parameter not in hooked:
                    hooked.add(parameter)
                    parameter.register_hook(partial(_summed, mesh.get_group()))

        module.register_forward_pre_hook(hook_parameters)
        return module


def _summed(group: dist.ProcessGroup, gradient: Tensor) -> Tensor:
    gradient = gradient.clone()
    dist.all_reduce(gradient, group=group)
    return gradient
