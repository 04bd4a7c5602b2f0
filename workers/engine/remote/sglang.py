"""The dialect of SGLang's native server."""

from pathlib import Path
from typing import Any, Literal

from pipeline.protocol.errors import BadWeights, InvalidRequest
from pipeline.protocol.samples import Sampling
from workers.engine.protocol import EngineRequest, LogprobsKind
from workers.engine.remote.dialect import Call, LaunchPlan, ServerInfo, parse_token
from workers.engine.sampling import SampledToken

_STATIC_SHARE = 0.85  # of SGLang's memory, for weights and cache; its flag does not cover activations


class Sglang:
    """A `Dialect` for SGLang, whose logprobs have our meaning."""

    liveness_path = "/model_info"

    def __init__(self, call: Call) -> None:
        self._call = call

    @staticmethod
    def command(plan: LaunchPlan) -> tuple[list[str], dict[str, str]]:
        config = plan.folder / "sglang.yaml"  # the key goes in a file, since any user can read a flag
        config.write_text(f'admin-api-key: "{plan.key}"\n')
        flags = ["-m", "sglang.launch_server", "--model-path", plan.model, "--dtype", plan.dtype]
        flags += ["--host", "127.0.0.1", "--port", str(plan.port), "--config", str(config)]
        if plan.gpus:
            flags += ["--tp-size", str(plan.gpus)]
        else:
            flags += ["--device", "cpu", "--attention-backend", "torch_native", "--max-total-tokens", "8192"]
        if plan.memory_share:
            # SGLang takes a fraction of the memory that is free when it starts, not of the total.
            fraction = _STATIC_SHARE * min(1.0, plan.memory_share / plan.free_share)
            flags += ["--mem-fraction-static", f"{fraction:.3f}"]
        env = {
            "SGLANG_HOST_IP": "127.0.0.1",
            # With its usual TCP store, it would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{plan.folder}/store-{plan.port}",
        }
        return flags, env

    async def inspect(self) -> ServerInfo:
        info = await self._call("/server_info")
        names = [info.get(key) or "" for key in ("model_path", "tokenizer_path", "served_model_name")]
        return ServerInfo(info["max_req_input_len"], names)

    async def weights_label(self) -> str:
        info = await self._call("/model_info")
        return str(info.get("weight_version"))

    def check_request(self, request: EngineRequest) -> LogprobsKind | None:
        sampling = request.sampling
        if sampling.seed is not None and not request.seed_is_random and sampling.temperature > 0:
            raise InvalidRequest("seed: SGLang cannot seed a request; leave it out, or use another engine")
        return None

    async def sample(self, ids: list[int], sampling: Sampling) -> list[SampledToken]:
        parameters = {
            **sampling.model_dump(include={"temperature", "top_p", "stop", "stop_token_ids", "ignore_eos"}),
            "max_new_tokens": sampling.max_tokens,
            "top_k": sampling.top_k or -1,
            "skip_special_tokens": False,
        }
        return await self._generate("output", ids, parameters, sampling.top_logprobs)

    async def score(self, ids: list[int], top_logprobs: int) -> list[SampledToken]:
        parameters = {"max_new_tokens": 1, "temperature": 0}
        tokens = await self._generate("input", ids, parameters, top_logprobs, logprob_start_len=0)
        return tokens[1:]

    async def load(self, folder: Path, label: str) -> None:
        update = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
        reply = await self._call("/update_weights_from_disk", update)
        if not reply["success"]:
            raise BadWeights(f"SGLang says: {reply['message']}")

    async def _generate(
        self,
        side: Literal["input", "output"],
        ids: list[int],
        parameters: dict[str, Any],
        top_logprobs: int,
        **fields: Any,
    ) -> list[SampledToken]:
        """Call `/generate`, and return the tokens of the prompt or of the completion."""
        body = {
            "input_ids": ids,
            "sampling_params": parameters,
            "return_logprob": True,
            "top_logprobs_num": top_logprobs,
            **fields,
        }
        info = (await self._call("/generate", body))["meta_info"]
        tokens = info[f"{side}_token_logprobs"]
        tops = info[f"{side}_top_logprobs"] if top_logprobs else [None] * len(tokens)
        return [
            parse_token(token, logprob, {id: value for value, id, _ in top or []}, top_logprobs)
            for (logprob, token, _), top in zip(tokens, tops, strict=True)
        ]
