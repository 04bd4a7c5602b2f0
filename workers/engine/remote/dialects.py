"""What differs between vLLM and SGLang: their requests and replies."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pipeline.protocol.errors import InvalidRequest, ModelRefused, WorkerError
from pipeline.protocol.samples import Sampling
from workers.engine.protocol import EngineRequest, LogprobsKind
from workers.engine.samples import SampledToken, refuse_processors

_LOG_ZERO = -1e30  # stands for minus infinity among top logprobs

_SLICE_CHUNKS = 16  # in one request to a server that cannot stream

_COMPLETIONS = "/v1/completions"
_CACHE_TOKENS = re.compile(rb'^vllm:cache_config_info\{.*\bkv_cache_size_tokens="(\d+)"', re.MULTILINE)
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


class RouteRefused(WorkerError):
    """The server lacks the route, or does not let this worker use it."""


@dataclass(frozen=True)
class ServerInfo:
    """What a running server says about its model."""

    max_model_len: int
    model_names: list[str]
    cache_tokens: int | None  # the size of its KV cache, if it tells
    slow_path: str | None = None


class Http(Protocol):
    """The part of a `Server` that a dialect speaks through."""

    async def call(self, path: str, body: Any = None) -> Any: ...

    def read(self, path: str, body: Any = None) -> AsyncGenerator[bytes, None]: ...

    async def error(self, path: str, status: int, text: str) -> Exception: ...


class Dialect(Protocol):
    """Speaks to one kind of server. An `adapter` is the name of a LoRA that the server has loaded."""

    liveness_path: str  # a route that answers quickly while the server is alive

    async def inspect(self) -> ServerInfo:
        """Ask a server that has just come up about its model and its settings."""

    def check_request(self, request: EngineRequest) -> LogprobsKind | None:
        """Refuse a request that the server cannot honour, and return what its logprobs will mean."""

    def sample(
        self, ids: list[int], sampling: Sampling, adapter: str | None, chunk_tokens: int
    ) -> AsyncGenerator[list[SampledToken], None]:
        """Yield a completion of `ids` as it grows. It may end early. Closing the generator aborts it."""

    async def score(
        self, ids: list[int], top_logprobs: int, adapter: str | None = None, start: int = 1
    ) -> list[SampledToken]:
        """Return the untempered logprob of each of `ids[start:]`."""


async def read_events(http: Http, path: str, body: Any) -> AsyncGenerator[list[Any], None]:
    """Yield the server-sent events of a request, all that have arrived at once, and raise an error event."""
    unfinished = b""
    async with aclosing(http.read(path, body | {"stream": True})) as pieces:
        async for piece in pieces:
            *lines, unfinished = (unfinished + piece).split(b"\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
            for event in events:
                if error := event.get("error"):
                    raise await http.error(path, error.get("code") or 500, error["message"])
            if events:
                yield events


def parse_token(
    token: int, logprob: float | None, candidates: Mapping[int, float | None], top_logprobs: int
) -> SampledToken:
    """Build a token from a server's reply, with the likeliest `top_logprobs` of the `candidates`.

    JSON has no NaN or infinity, so servers send null for those.
    """
    logprobs = {id: _LOG_ZERO if value is None else value for id, value in candidates.items()}
    top_ids = sorted(logprobs, key=lambda id: -logprobs[id])[:top_logprobs]
    return SampledToken(
        token=token,
        logprob=float("nan") if logprob is None else logprob,
        top_token_ids=top_ids,
        top_logprobs=[logprobs[id] for id in top_ids],
    )


class Sglang:
    """A `Dialect` for SGLang, whose logprobs have our meaning."""

    liveness_path = "/model_info"

    def __init__(self, http: Http) -> None:
        self._http = http
        self._streams = True
        self._max_top_k = 0  # up to which it reports the logprob under the truncated distribution

    async def inspect(self) -> ServerInfo:
        info = await self._http.call("/server_info")
        names = [info.get(key) or "" for key in ("model_path", "tokenizer_path", "served_model_name")]
        self._streams = bool(info.get("incremental_streaming_output"))  # or each chunk repeats all before it
        self._max_top_k = info.get("sampling_mask_max_tokens", 0)
        slow_path = (
            None if self._streams else "SGLang lacks --incremental-streaming-output, so samples go in slices"
        )
        return ServerInfo(info["max_req_input_len"], names, info.get("max_total_num_tokens"), slow_path)

    def check_request(self, request: EngineRequest) -> LogprobsKind | None:
        sampling = request.sampling
        refuse_processors(sampling, "SGLang")
        if sampling.seed is not None and not request.seed_is_random and sampling.temperature > 0:
            raise InvalidRequest("seed: SGLang cannot seed a request; leave it out, or use another engine")
        if sampling.truncated and not 0 < sampling.top_k <= self._max_top_k:
            raise InvalidRequest(
                f"{'top_k' if sampling.top_k else 'top_p'}: SGLang gives kept_logmass only with a top_k of "
                f"at most {self._max_top_k}; set one, or use another engine"
            )
        return None

    async def sample(
        self, ids: list[int], sampling: Sampling, adapter: str | None, chunk_tokens: int
    ) -> AsyncGenerator[list[SampledToken], None]:
        parameters = {
            **sampling.model_dump(include={"temperature", "top_p", "stop", "stop_token_ids", "ignore_eos"}),
            "max_new_tokens": sampling.max_tokens,
            "top_k": sampling.top_k or -1,
            "skip_special_tokens": False,
            "stream_interval": chunk_tokens,
        }
        body = self._body(ids, parameters, sampling.top_logprobs, adapter)
        body["return_sampling_mask"] = sampling.truncated
        if not self._streams:
            parameters["max_new_tokens"] = min(sampling.max_tokens, _SLICE_CHUNKS * chunk_tokens)
            yield await self._sampled(await self._http.call("/generate", body), sampling)
            return
        async with aclosing(read_events(self._http, "/generate", body)) as batches:
            async for events in batches:
                yield [token for event in events for token in await self._sampled(event, sampling)]

    async def score(
        self, ids: list[int], top_logprobs: int, adapter: str | None = None, start: int = 1
    ) -> list[SampledToken]:
        body = self._body(ids, {"max_new_tokens": 1, "temperature": 0}, top_logprobs, adapter)
        reply = await self._http.call("/generate", body | {"logprob_start_len": start - 1})
        return self._tokens(reply["meta_info"], "input", top_logprobs)[1:]

    async def _sampled(self, reply: Any, sampling: Sampling) -> list[SampledToken]:
        """Return the new tokens of a reply or a chunk, or raise the error that ended its request."""
        info = reply["meta_info"]
        if (end := info.get("finish_reason")) and end["type"] == "abort":
            if end.get("status_code"):
                raise await self._http.error("/generate", end["status_code"], end["message"])
            return []
        tokens = self._tokens(info, "output", sampling.top_logprobs)
        if not sampling.truncated:
            return tokens
        pairs = zip(tokens, info["output_token_sampling_logprobs"], strict=True)
        return [
            token._replace(kept_logmass=min(0.0, token.logprob - truncated)) for token, truncated in pairs
        ]

    @staticmethod
    def _body(
        ids: list[int], parameters: dict[str, Any], top_logprobs: int, adapter: str | None
    ) -> dict[str, Any]:
        return {
            "input_ids": ids,
            "sampling_params": parameters,
            "return_logprob": True,
            "top_logprobs_num": top_logprobs,
            "lora_path": adapter,
        }

    @staticmethod
    def _tokens(info: Any, side: Literal["input", "output"], top_logprobs: int) -> list[SampledToken]:
        """Return the tokens of the prompt or of the completion."""
        tokens = info[f"{side}_token_logprobs"]
        tops = info[f"{side}_top_logprobs"] if top_logprobs else [None] * len(tokens)
        return [
            parse_token(token, logprob, {id: value for value, id, _ in top or []}, top_logprobs)
            for (logprob, token, _), top in zip(tokens, tops, strict=True)
        ]


class Vllm:
    """A `Dialect` for vLLM. What its logprobs mean depends on the server's `--logprobs-mode`."""

    liveness_path = "/health"

    def __init__(self, http: Http) -> None:
        self._http = http
        self._model = ""
        self._max_model_len = 0
        self._last_token_lock = asyncio.Lock()
        self._processed_logprobs = True  # tempered, and renormalised after min-p, top-k and top-p

    async def inspect(self) -> ServerInfo:
        card = (await self._http.call("/v1/models"))["data"][0]
        self._model, self._max_model_len = card["id"], card["max_model_len"]
        with suppress(RouteRefused):
            await self._http.call("/resume", {})  # an update may have been cut short
        await self._detect_logprobs_mode()
        return ServerInfo(
            self._max_model_len, [card["id"], card.get("root") or ""], await self._cache_tokens()
        )

    def check_request(self, request: EngineRequest) -> LogprobsKind | None:
        sampling = request.sampling
        # It gives no logprob from before a penalty beside the one from after. And a sample that is resumed
        # becomes part of the prompt, where grammars, budgets and most penalties do not see it.
        refuse_processors(sampling.model_copy(update={"min_p": 0.0}), "vLLM")
        if 0 < sampling.temperature < _MIN_TEMPERATURE:
            raise InvalidRequest(f"temperature: vLLM takes 0, or at least {_MIN_TEMPERATURE}")
        if self._processed_logprobs:
            return "renormalised" if sampling.has_kept_logmass else None
        if sampling.has_kept_logmass:
            name = "min_p" if sampling.min_p else "top_k" if sampling.top_k else "top_p"
            raise InvalidRequest(
                f"{name}: this vLLM server does not report the logprobs "
                "that it samples from; start it with --logprobs-mode processed_logprobs"
            )
        return None if sampling.temperature in (0, 1) else "untempered"

    async def sample(
        self, ids: list[int], sampling: Sampling, adapter: str | None, chunk_tokens: int
    ) -> AsyncGenerator[list[SampledToken], None]:
        names = {"max_tokens", "temperature", "seed", "stop", "stop_token_ids", "ignore_eos"}
        if sampling.has_kept_logmass:
            names |= {"top_p", "top_k", "min_p"}
        fields = sampling.model_dump(include=names)
        body = self._body(
            ids, adapter, logprobs=sampling.top_logprobs, stream_interval=chunk_tokens, **fields
        )
        async with aclosing(read_events(self._http, _COMPLETIONS, body)) as batches:
            async for events in batches:
                choices = [choice for event in events for choice in event["choices"]]
                tokens = [
                    token for choice in choices for token in self._tokens(choice, sampling.top_logprobs)
                ]
                if sampling.has_kept_logmass:  # renormalised logprobs leave nothing to subtract
                    tokens = [token._replace(kept_logmass=0.0) for token in tokens]
                yield tokens

    async def score(
        self, ids: list[int], top_logprobs: int, adapter: str | None = None, start: int = 1
    ) -> list[SampledToken]:
        if len(ids) == self._max_model_len:  # vLLM takes only a prompt that leaves room for a new token
            tokens = await self.score(ids[:-1], top_logprobs, adapter, start)
            return [*tokens, await self._score_last(ids, top_logprobs, adapter)]
        choice = await self._complete(ids, adapter, prompt_logprobs=top_logprobs)
        tokens = []
        for token, row in zip(ids[start:], choice["prompt_logprobs"][start:], strict=True):
            candidates = {int(id): entry["logprob"] for id, entry in row.items()}
            tokens.append(self._token(token, candidates, top_logprobs))
        return tokens

    async def _score_last(self, ids: list[int], top_logprobs: int, adapter: str | None) -> SampledToken:
        """Score the last of `ids` as a candidate for the next token."""
        candidates: dict[int, float] = {}
        # One at a time: a request for chosen ids displaces the top logprobs of the others in its batch.
        async with self._last_token_lock:
            for chosen in (None, ids[-1:]):
                choice = await self._complete(
                    ids[:-1], adapter, logprobs=top_logprobs, logprob_token_ids=chosen
                )
                candidates |= self._candidates(choice)[0]
        return self._token(ids[-1], candidates, top_logprobs)

    async def _cache_tokens(self) -> int | None:
        with suppress(RouteRefused):
            metrics = b"".join([piece async for piece in self._http.read("/metrics")])
            if found := _CACHE_TOKENS.search(metrics):
                return int(found[1])
        return None

    async def _detect_logprobs_mode(self) -> None:
        """Find out the server's `--logprobs-mode`: with top_k = 1, processed logprobs are all 0."""

        async def logprobs(**fields: Any) -> list[float]:
            choice = await self._complete([0, 1], None, max_tokens=4, logprobs=0, ignore_eos=True, **fields)
            return [token.logprob for token in self._tokens(choice, 0)]

        top_1, greedy = await logprobs(temperature=1, top_k=1), await logprobs()
        if max(top_1 + greedy) > 1e-4:
            raise ModelRefused("this vLLM server returns logits; give it --logprobs-mode processed_logprobs")
        self._processed_logprobs = sum(top_1) > sum(greedy) / 2

    async def _complete(self, ids: list[int], adapter: str | None, **fields: Any) -> Any:
        """Return a whole completion, by default of one greedy token."""
        body = self._body(ids, adapter, **{"max_tokens": 1, "temperature": 0, **fields})
        return (await self._http.call(_COMPLETIONS, body))["choices"][0]

    def _body(self, ids: list[int], adapter: str | None, **fields: Any) -> dict[str, Any]:
        return {"model": adapter or self._model, "prompt": ids, **_DEFAULT_FIELDS, **fields}

    def _tokens(self, choice: Any, top_logprobs: int) -> list[SampledToken]:
        pairs = zip(choice["token_ids"], self._candidates(choice), strict=True)
        return [self._token(token, candidates, top_logprobs) for token, candidates in pairs]

    @staticmethod
    def _candidates(choice: Any) -> list[dict[int, float]]:
        """Return the logprobs by id at each new position, which include the sampled token's."""
        rows = choice["logprobs"]["top_logprobs"]
        return [{int(name.removeprefix("token_id:")): value for name, value in row.items()} for row in rows]

    @staticmethod
    def _token(token: int, candidates: dict[int, float], top_logprobs: int) -> SampledToken:
        logprob = candidates[token]
        return parse_token(token, None if logprob == _NO_LOGPROB else logprob, candidates, top_logprobs)
