"""Gives a vLLM or SGLang server new weights and adapters, and knows which version it holds.

A server's 200 is not believed: a version gets its number only once the server has passed the trial of
`trial.py`. A launched server that fails it is started on each new checkpoint, and an attached one is refused.
"""

import asyncio
import logging
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from pipeline.protocol.errors import BadWeights, EngineDied, ModelRefused, PipelineError, WorkerError
from pipeline.runtime.child import scratch_folder
from pipeline.runtime.shared_folder import SharedFolder
from workers.engine.remote import checkpoints, trial
from workers.engine.remote.dialects import RouteRefused
from workers.engine.remote.server import Server, Start
from workers.model import lora
from workers.model.checkpoint import architecture, loading, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.decoder import check_merge
from workers.model.devices import DTYPES
from workers.model.internals import keeps_float32

log = logging.getLogger(__name__)

UNKNOWN_VERSION = -1  # of a server whose weights nobody can vouch for
_LABEL_PREFIX = "rollstream-"  # marks a server whose weights are no longer those that it started with
_ON_TRIAL = "-trial"  # ends the label of a server that may garble what it reloads
_DEATHS_PER_UPDATE = 3  # of the server, after which the version is to blame
_LORA_FLAGS = {
    "vllm": "VLLM_SERVER_DEV_MODE=1, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora",
    "sglang": "--enable-lora, --lora-target-modules all",
}

_Paused = Callable[[], AbstractAsyncContextManager[None]]


def skeleton(config: Any) -> nn.Module:
    """Build the model without its data, and a wrapper without its towers, which the server keeps.

    If the model is quantised or transformers cannot build it, every update is refused.
    """
    loading.refuse_classifier(config)
    if architecture.quantisation(config):
        return nn.Module()
    try:
        with torch.device("meta"):
            if not wrappers.wrapper_class(config):
                return AutoModelForCausalLM.from_config(config)
            model = AutoModelForMultimodalLM.from_config(config)
    except Exception:
        return nn.Module()
    wrappers.keep_language_model(model)
    return model


class _Policy(NamedTuple):
    """A version as a server loads it."""

    version: int
    base: SharedFolder | None  # its checkpoint; None for the weights that the server starts with
    adapter: lora.Adapter


class _AdapterRefused(BadWeights):
    """The server cannot apply an adapter, and still holds the adapter's base."""


class Updates:
    """The weights of one server.

    Args:
        model: the model whose weight names the server has.
        folder: where to write checkpoints, if the server cannot read this host's temporary folder.
    """

    def __init__(self, model: str, server: Server, folder: str | None = None) -> None:
        self._config = architecture.load_config(model)
        self._saved_adapter = AdapterFolder.find(model)
        self.skeleton: Any = skeleton(self._config)
        self.server_dtype: str | None = None
        self.version = 0
        self.adapter_name: str | None = None  # under which requests ask for this version, if it is a LoRA
        self._server = server
        self._parent_folder = folder
        self._latest = _Policy(0, None, {})  # what a restarted server must load
        self._started = False
        self._installing = asyncio.Lock()
        self._restored = asyncio.Event()
        self._own_prefix = f"{_LABEL_PREFIX}{secrets.token_hex(4)}-"  # of labels and of adapters' names
        self._label = ""  # what the server's weights should be called
        self._loaded: Path | None = None  # the checkpoint that the server holds
        # What the trials have shown
        self._reloads = False
        self._reload_problem = ""
        self._adapted_kinds: set[str] = set()
        self._adapter_problem = ""
        self._adapter_retries = 2
        self._note_dtype()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Create the folder for the server's adapters and trial files. It outlives the server's restarts."""
        with scratch_folder(self._parent_folder) as self._scratch:
            if self._parent_folder:
                self._scratch.chmod(0o755)  # the server may run as another user
            if self._saved_adapter:  # the server starts on the base model
                self._latest = _Policy(0, None, await asyncio.to_thread(self._read_saved_adapter))
                if self._server.launch and not self._why_no_adapter(self._latest.adapter):
                    rank = max(self._server.start.lora_rank, checkpoints.rank_of(self._latest.adapter))
                    self._server.start = Start(lora_rank=rank)
            try:
                yield
            finally:
                _release(self._latest)

    async def restore(self) -> None:
        """Bring a server that has just come up to the latest weights."""
        async with self._installing:
            await self._restore()
        self._started = True
        self._restored.set()

    async def _restore(self) -> None:
        self._label = await self._read_label()
        updated = self._label.startswith(_LABEL_PREFIX)
        if self._started and updated and not self._label.startswith(self._own_prefix):
            raise ModelRefused("another worker changes this server's weights; a server takes one worker")
        self.version = UNKNOWN_VERSION if updated else 0
        self._loaded = self._server.start.checkpoint
        await self._unload_adapter()
        if self._adapter_problem and self._adapter_retries:  # its cause may have gone with the old process
            self._adapter_problem, self._adapter_retries = "", self._adapter_retries - 1
        if not self._server.launch:  # it may be another process by now, with other flags
            await self._server.read_settings()
            self._note_dtype()
            self._reloads, self._adapted_kinds, self._adapter_problem = False, set(), ""
            if not self._label.endswith(_ON_TRIAL):
                self._reload_problem = ""
            elif not self._reload_problem:
                self._reload_problem = "an earlier update did not pass its trial; restart the server"

        try:
            if self._latest.base:
                await self._install(self._latest)
            elif self._saved_adapter:
                await self._install_saved_adapter(has_base=not updated)
        except BadWeights as error:
            if not self._started:
                raise ModelRefused(
                    f"cannot serve the adapter {self._config.name_or_path!r}: {error}"
                ) from None
            problem = f"{self._server.name} did not load version {self._latest.version} again: {error}"
            if self._server.launch:  # a new worker would catch up, and this one would not
                raise WorkerError(problem) from None
            log.error("%s", problem)

    async def swap(
        self,
        weights: dict[str, Any],
        changed: set[str],
        version: int,
        adapter: lora.Adapter | None,
        paused: _Paused,
    ) -> None:
        """Write a version's files, and have the server load them.

        Inside `paused()` the engine has no request open. An error there restarts the server.
        """
        self._check_can_load()
        await asyncio.to_thread(lora.check, self.skeleton, adapter or {})
        for _ in range(_DEATHS_PER_UPDATE):
            with suppress(EngineDied):
                return await self._swap(weights, version, adapter or {}, paused)
            await self._restored.wait()
        raise BadWeights(f"{self._server.name} died {_DEATHS_PER_UPDATE} times while it loaded this version")

    async def _swap(
        self, weights: dict[str, Any], version: int, adapter: lora.Adapter, paused: _Paused
    ) -> None:
        start = self._server.start
        new = await asyncio.to_thread(self._write, version, weights, adapter)
        try:
            async with paused(), self._installing:
                try:
                    await self._install(new)
                except _AdapterRefused:
                    new = await asyncio.to_thread(self._write, version, weights, adapter)
                    await self._install(new)
                self._latest, new = new, self._latest
        except Exception:
            self._server.start = start
            self._restored.clear()
            raise
        finally:
            await asyncio.to_thread(_release, new)

    async def check(self) -> None:
        """Raise `EngineDied` if someone else has changed the weights of an attached server."""
        if not self._server.launch and await self._read_label() != self._label:
            raise EngineDied("the server's weights were changed under this worker")

    def _note_dtype(self) -> None:
        """Have publishers send half precision, unless the server keeps some weights in float32."""
        dtype = DTYPES.get(self._server.dtype or "")
        if dtype and dtype.itemsize == 2 and hasattr(self.skeleton, "config"):
            self.server_dtype = None if keeps_float32(self.skeleton, dtype) else self._server.dtype

    def _read_saved_adapter(self) -> lora.Adapter:
        """Return the adapter that the worker was started with, if it is a plain LoRA, without its towers."""
        assert self._saved_adapter
        layers = dict(self.skeleton.named_modules())
        adapter = loading.plain_lora(self._saved_adapter, self._config) or {}
        return {name: one for name, one in adapter.items() if hasattr(layers.get(name), "weight")}

    async def _install_saved_adapter(self, *, has_base: bool) -> None:
        """Serve the adapter that the worker was started with: as it is if that works, and else merged."""
        if has_base and self._latest.adapter and not self._why_no_adapter(self._latest.adapter):
            with suppress(_AdapterRefused):
                return await self._install(self._latest)
        self._latest = await asyncio.to_thread(self._write_saved_adapter)
        await self._install(self._latest)

    def _write_saved_adapter(self) -> _Policy:
        with _explained(self._why_no_adapter(self._latest.adapter)):
            # A server's default dtype is its checkpoint's.
            check_merge(self._config, DTYPES.get(self._server.dtype or "", self._config.dtype))
        merged = loading.load(self._config, torch.float32)
        if loading.is_tied(self.skeleton) and not loading.is_tied(merged):
            raise BadWeights(
                "it unties its base model's head, which a server cannot do. "
                "Use the native engine, or merge it and save the model"
            )
        return self._write(0, merged.state_dict(), {})

    def _write(self, version: int, weights: dict[str, Any], adapter: lora.Adapter) -> _Policy:
        """Write the checkpoint, unless the host has it. An adapter that the server cannot take is merged."""
        if problem := self._why_no_adapter(adapter):
            with _explained(problem):
                weights = checkpoints.merge(
                    self.skeleton, weights, adapter, DTYPES.get(self._server.dtype or "")
                )
            adapter = {}
        digest = weights.digest if isinstance(weights, loading.Weights) else secrets.token_hex()
        key = f"{self._config.name_or_path} {digest}"
        base = SharedFolder(key, self._parent_folder, 0o755 if self._parent_folder else 0o700)
        checkpoints.write_checkpoint(base.path, self.skeleton, weights)
        return _Policy(
            version, base, {name: lora.Lora(a.clone(), b.clone(), s) for name, (a, b, s) in adapter.items()}
        )

    def _why_no_adapter(self, adapter: lora.Adapter) -> str:
        """Say why the server cannot take this adapter, if there is one and it cannot."""
        rank, server = checkpoints.rank_of(adapter), self._server
        if not rank or self._adapter_problem:
            return self._adapter_problem if rank else ""
        if server.launch:
            return "its LoRA kernels need half precision" if server.gpus and server.dtype == "float32" else ""
        if rank > server.attached_lora_rank:
            return f"start it with {_LORA_FLAGS[server.name]} and a --max-lora-rank of at least {rank}"
        return ""

    def _check_can_load(self) -> None:
        """Raise `BadWeights` if the server can neither reload weights nor be launched on them."""
        if self._reload_problem and (not self._server.launch or wrappers.is_wrapper(self.skeleton)):
            raise BadWeights(self._reload_problem)

    async def _install(self, policy: _Policy) -> None:
        """Have the server compute with a version. It has no number until that is verified."""
        self.version = UNKNOWN_VERSION
        before = await trial.probe(self._server, self.adapter_name)
        await self._unload_adapter()
        await self._make_room_for(policy)
        if policy.base and policy.base.path != self._loaded:
            await self._install_base(policy.base.path, policy.version)
        if policy.adapter:
            try:
                await self._install_adapter(policy.adapter, before)
            except PipelineError as error:
                self._adapter_problem = str(error)
                raise _AdapterRefused(str(error)) from error
        self.version = policy.version

    async def _make_room_for(self, policy: _Policy) -> None:
        """Launch the server again if it has no room for the adapter. Until then LoRA would only slow it."""
        rank, start = checkpoints.rank_of(policy.adapter), self._server.start
        if not self._server.launch or rank <= start.lora_rank:
            return
        try:
            await self._relaunch(start._replace(lora_rank=rank))
        except ModelRefused as error:
            self._adapter_problem = str(error)
            await self._relaunch(start)
            raise _AdapterRefused(str(error)) from error

    async def _relaunch(self, start: Start) -> None:
        self._reloads, self._adapted_kinds = False, set()  # other flags mean other kernels
        self._loaded, self._label = start.checkpoint, ""
        await self._server.relaunch(start)

    async def _install_base(self, checkpoint: Path, version: int) -> None:
        """Reload the weights. A server that fails its trial is launched on each checkpoint from then on."""
        self._loaded = None
        if not self._reload_problem:
            try:
                await self._reload_and_verify(checkpoint, f"{self._own_prefix}{version}")
            except trial.FailedTrial as error:
                self._reload_problem = str(error)
                self._check_can_load()
                log.warning("%s, so it is started again for each update", error)
        if self._reload_problem:
            self._check_can_load()
            await self._relaunch(self._server.start._replace(checkpoint=checkpoint))
        self._loaded = checkpoint

    async def _reload_and_verify(self, checkpoint: Path, label: str) -> None:
        """Put the server on trial at its first update, and at any that leaves its logprobs as they were."""
        if self._reloads:
            before = await trial.probe(self._server)
            await self._reload(label, checkpoint)
            if await trial.has_moved(self._server, None, before):
                return
        elif not self._label.startswith(_LABEL_PREFIX):  # one with a label has passed this part
            await trial.try_own_files(self._server, partial(self._reload, label + _ON_TRIAL))
        await trial.try_checkpoint(self._server, partial(self._reload, label), checkpoint, self._scratch)
        self._reloads = True

    async def _install_adapter(self, adapter: lora.Adapter, before: Tensor) -> None:
        """Hold a trial for new kinds of layer, and if the logprobs are the base's or as `before`."""
        kinds = set(map(trial.kind_of, adapter))
        if kinds <= self._adapted_kinds:
            name = await self._load_adapter(adapter)
            if await trial.has_moved(self._server, name, before, await trial.probe(self._server)):
                return
        await trial.try_adapter(self._server, self._load_adapter, adapter)
        self._adapted_kinds |= kinds
        await self._load_adapter(adapter)

    async def _read_label(self) -> str:
        """Return the name that the last update gave the server's weights."""
        if self._server.name == "sglang":
            return str((await self._server.call("/model_info")).get("weight_version"))
        with suppress(RouteRefused):  # without VLLM_SERVER_DEV_MODE, its weights cannot have been changed
            return str((await self._server.call("/weight_info"))["weight_version"])
        return ""

    async def _reload(self, label: str, folder: Path | None = None) -> None:
        """Load a checkpoint, by default the server's own, under a label, and reset the prefix cache."""
        self._label = label
        call = self._server.call
        if self._server.name == "sglang":
            path = str(folder or (await call("/model_info"))["model_path"])
            update = {"model_path": path, "weight_version": label, "flush_cache": True}
            reply = await call("/update_weights_from_disk", update | {"abort_all_requests": True})
            if not reply["success"]:
                raise BadWeights(f"SGLang says: {reply['message']}")
            return
        try:
            await call("/pause?mode=abort", {})
        except RouteRefused as error:
            raise BadWeights(f"vLLM takes updates only with VLLM_SERVER_DEV_MODE=1: {error}") from None
        await call("/update_weight_version", {"new_version": label})
        keywords = {"weights_path": str(folder)} if folder else {}
        await call("/collective_rpc", {"method": "reload_weights", "kwargs": keywords})
        reset = await call("/reset_prefix_cache", {})
        await call("/resume", {})
        if isinstance(reset, dict) and reset.get("success") is False:
            raise BadWeights("vLLM kept its prefix cache")

    async def _load_adapter(self, adapter: lora.Adapter) -> str:
        """Replace the server's adapter, and return its name. That is new, and so misses the prefix cache."""
        await self._unload_adapter()
        name = self.adapter_name = self._own_prefix + secrets.token_hex(4)
        await asyncio.to_thread(checkpoints.write_adapter, self._scratch / name, adapter)
        await self._call_lora("load_lora_adapter", lora_name=name, lora_path=str(self._scratch / name))
        return name

    async def _unload_adapter(self) -> None:
        name, self.adapter_name = self.adapter_name, None
        if name:
            with suppress(PipelineError):  # a server that was restarted does not have it
                await self._call_lora("unload_lora_adapter", lora_name=name)
            shutil.rmtree(self._scratch / name, ignore_errors=True)

    async def _call_lora(self, route: str, **body: str) -> None:
        """Call a route for adapters. Both servers tell a failure by the status, and vLLM answers in text."""
        async for _ in self._server.read(
            f"/v1/{route}" if self._server.name == "vllm" else f"/{route}", body
        ):
            pass


def _release(policy: _Policy) -> None:
    if policy.base:
        policy.base.close()


@contextmanager
def _explained(why_merged: str) -> Iterator[None]:
    """Add to the refusal of a merge why the server was not given the adapter as it is."""
    try:
        yield
    except (BadWeights, ModelRefused) as error:
        if not why_merged:
            raise
        raise BadWeights(f"the server does not take the adapter: {why_merged}. And {error}") from None
