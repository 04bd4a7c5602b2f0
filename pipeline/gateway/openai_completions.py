"""OpenAI's completions, whole or streamed, with `echo` and vLLM's `prompt_logprobs`."""

from functools import partial
from itertools import chain
from typing import Self

from pydantic import SkipValidation, model_validator
from starlette.requests import Request
from starlette.responses import Response

from pipeline.compat.parameters import sampling_from
from pipeline.compat.sglang import as_batch
from pipeline.gateway.handlers import Flag, Gateway, NoTopLogprobs, TopLogprobs
from pipeline.gateway.openai import Formatter, Json, OpenAIRequest, Sent, find_token_namer, respond
from pipeline.gateway.replies import LazyArray, TokenNamer, echo_logprobs, prompt_logprobs, text_logprobs
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Group, prompt_scores
from pipeline.protocol.samples import Prompt, Sample, Sampling, iter_field


class CompletionRequest(OpenAIRequest):
    """The body of `/v1/completions`."""

    prompt: SkipValidation[Prompt | list[Prompt] | None] = None
    logprobs: TopLogprobs = None
    top_logprobs: NoTopLogprobs = None
    prompt_logprobs: TopLogprobs = None
    echo: Flag = False
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.add_special_tokens is False and any(isinstance(one, str) for one in as_batch(self.prompt)[0]):
            raise ValueError("add_special_tokens: false needs a prompt of ids, which /tokenize gives")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs: not supported with stream")
        if self.stream and self.score_prompt is not None:
            raise ValueError("echo: not supported with both logprobs and stream")
        return self

    @property
    def score_prompt(self) -> int | None:
        """How many top logprobs the prompt is scored with, or None if it is not scored."""
        counts = self.prompt_logprobs, self.logprobs if self.echo else None
        return max((count for count in counts if count is not None), default=None)

    @property
    def only_prompt(self) -> bool:
        """True if the caller wants the prompt or its logprobs, and no new tokens."""
        wants_prompt = self.echo or self.prompt_logprobs is not None
        return wants_prompt and not self.stream and self.parameters.get("max_tokens") == 0

    def sampling(self) -> Sampling:
        """Return the sampling parameters. A job samples at least one token, which a reply may leave out."""
        parameters = {**self.parameters, "max_tokens": 1} if self.only_prompt else self.parameters
        return sampling_from(parameters, max_tokens=16, top_logprobs=self.logprobs or 0)


class CompletionFormatter(Formatter):
    """Builds the reply of `/v1/completions`."""

    request: CompletionRequest
    _name_token: TokenNamer

    def whole(self, groups: list[Group]) -> Json:
        if self.request.only_prompt:
            for group in groups:
                group.samples = [Sample(finish_reason="length") for _ in group.samples]
        return super().whole(groups)

    def _kind(self) -> str:
        return "text_completion"

    def _content(self, group: Group, sample: Sample, sent: Sent) -> Json:
        start = len(sent.token_ids)
        scores = prompt_scores(group)
        echoed = self._prompt_text(group) if self.request.echo and not start else ""
        content: Json = {"text": echoed + sent.new_text("text", sample.text)}
        if self.request.logprobs is not None:
            columns = text_logprobs(sample, start, self._name_token, sent.cursor, shift=len(echoed))
            if self.request.echo and scores:
                ids = partial(iter_field, group, "prompt_ids")
                before = echo_logprobs(ids, echoed, scores, self.request.logprobs, self._name_token)
                columns = {name: chain(before[name], column) for name, column in columns.items()}
            content["logprobs"] = {name: LazyArray(column) for name, column in columns.items()}
        if self.request.prompt_logprobs is not None and scores:
            count = self.request.prompt_logprobs
            content["prompt_logprobs"] = prompt_logprobs(scores, count, self._name_token)
        return content

    def _prompt_text(self, group: Group) -> str:
        """Return the prompt as it was sent, or else its decoded ids. A partial group has only the ids."""
        prompt = as_batch(self.request.prompt)[0][0] if self.request.stream else group.prompt
        if isinstance(prompt, str):
            return prompt
        assert self._name_token.vocabulary is not None
        return self._name_token.vocabulary.decode(group.prompt_ids)


async def completions(gateway: Gateway, http: Request) -> Response:
    """Complete one prompt or a batch."""
    request = CompletionRequest.parse(await gateway.read_json(http))
    sampling = request.sampling()
    prompts, _ = as_batch(request.prompt)
    worker = (await gateway.client.workers("generate"))[0]
    name_token = TokenNamer()
    if request.echo or request.logprobs is not None or request.prompt_logprobs is not None:
        name_token = await find_token_namer(worker, gateway.config, by_id=request.return_tokens_as_token_ids)
    if request.echo and name_token.vocabulary is None and not all(isinstance(one, str) for one in prompts):
        raise InvalidRequest("echo: a prompt of ids needs a tokenizer; start the gateway with --tokenizer")
    formatter = CompletionFormatter(request, worker.model or "", name_token)
    return await respond(gateway, http, formatter, prompts, sampling, score_prompt=request.score_prompt)
