"""The dialect of vLLM's OpenAI-style server."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.protocol.errors import BadWeights, InvalidRequest, ModelRefused
from pipeline.protocol.limits import TOP_LOGPROBS
from pipeline.protocol.samples import Sampling
from workers.engine.protocol import EngineRequest, LogprobsKind
from workers.engine.remote.dialect import Call, LaunchPlan, RouteRefused, ServerInfo, parse_token
from workers.engine.sampling import SampledToken

_MIN_TEMPERATURE = 0.01  # vLLM silently raises a lower temperature to this
_NO_LOGPROB = -9999.0  # what it sends for NaN and for minus infinity

# Every default is spelt out, or the server would take the checkpoint's.
_DEFAULT_FIELDS = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "skip_special_tokens": False,
}


class Vllm:
    """A `Dialect` for vLLM. What its logprobs mean depends on the server's `--logprobs-mode`."""

    liveness_path = "/health"

    def __init__(self, call: Call) -> None:
        self._call = call
        self._model = ""
        self._processed_logprobs = True  # tempered, and renormalised after top-k and top-p

    @staticmethod
    def command(plan: LaunchPlan) -> tuple[list[str], dict[str, str]]:
        flags = ["-m", "vllm.entrypoints.launchers.api_server.entry"]
        flags += ["--model", plan.model, "--dtype", plan.dtype]
        flags += ["--host", "127.0.0.1", "--port", str(plan.port), "--max-logprobs", str(TOP_LOGPROBS)]
        flags += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"]
        flags += ["--tensor-parallel-size", str(max(1, plan.gpus))]
        if plan.memory_share:
            flags += ["--gpu-memory-utilization", f"{plan.memory_share:g}"]
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        if not plan.gpus:
            env["VLLM_CPU_KVCACHE_SPACE"] = "2"
        return flags, env

    async def inspect(self) -> ServerInfo:
        card = (await self._call("/v1/models"))["data"][0]
        self._model = card["id"]
        with suppress(RouteRefused):
            await self._call("/resume", {})  # an update may have been cut short
        await self._detect_logprobs_mode()
        return ServerInfo(card["max_model_len"], [card["id"], card.get("root") or ""])

    async def weights_label(self) -> str:
        try:
            return str((await self._call("/weight_info"))["weight_version"])
        except RouteRefused:  # without VLLM_SERVER_DEV_MODE, its weights cannot have been changed
            return ""

    def check_request(self, request: EngineRequest) -> LogprobsKind | None:
        sampling = request.sampling
        if 0 < sampling.temperature < _MIN_TEMPERATURE:
            raise InvalidRequest(f"temperature: vLLM takes 0, or at least {_MIN_TEMPERATURE}")
        if self._processed_logprobs:
            return "renormalised" if sampling.truncated else None
        return None if sampling.temperature in (0, 1) else "untempered"

    async def sample(self, ids: list[int], sampling: Sampling) -> list[SampledToken]:
        names = {"max_tokens", "temperature", "seed", "stop", "stop_token_ids", "ignore_eos"}
        if sampling.truncated:
            names |= {"top_p", "top_k"}
        choice = await self._complete(
            ids, logprobs=sampling.top_logprobs, **sampling.model_dump(include=names)
        )
        logprobs, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        tokens = []
        for token, logprob, top in zip(choice["token_ids"], logprobs, tops, strict=True):
            candidates = {int(name.removeprefix("token_id:")): value for name, value in (top or {}).items()}
            known = None if logprob == _NO_LOGPROB else logprob
            tokens.append(parse_token(token, known, candidates, sampling.top_logprobs))
        return tokens

    async def score(self, ids: list[int], top_logprobs: int) -> list[SampledToken]:
        choice = await self._complete(ids, max_tokens=1, temperature=0, prompt_logprobs=top_logprobs)
        tokens = []
        for token, row in zip(ids[1:], choice["prompt_logprobs"][1:], strict=True):
            candidates = {int(id): entry["logprob"] for id, entry in row.items()}
            tokens.append(parse_token(token, candidates[token], candidates, top_logprobs))
        return tokens

    async def load(self, folder: Path, label: str) -> None:
        await self._call("/pause?mode=wait", {})
        await self._call("/update_weight_version", {"new_version": label})
        await self._call(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        )
        reset = await self._call("/reset_prefix_cache", {})
        await self._call("/resume", {})
        if isinstance(reset, dict) and reset.get("success") is False:
            raise BadWeights("vLLM kept its prefix cache")

    async def _detect_logprobs_mode(self) -> None:
        """Find out the server's `--logprobs-mode`: with top_k = 1, processed logprobs are all 0."""
        top_1 = await self.sample([0, 1], Sampling(max_tokens=4, top_k=1, ignore_eos=True))
        greedy = await self.sample([0, 1], Sampling(max_tokens=4, temperature=0, ignore_eos=True))
        if max(token.logprob for token in top_1 + greedy) > 1e-4:
            raise ModelRefused("this vLLM server returns logits; give it --logprobs-mode processed_logprobs")
        top_1_total = sum(token.logprob for token in top_1)
        greedy_total = sum(token.logprob for token in greedy)
        self._processed_logprobs = top_1_total > greedy_total / 2

    async def _complete(self, ids: list[int], **fields: Any) -> Any:
        body = {"model": self._model, "prompt": ids, **_DEFAULT_FIELDS, **fields}
        return (await self._call("/v1/completions", body))["choices"][0]
