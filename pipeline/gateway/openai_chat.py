"""OpenAI's chat completions, whole or streamed."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, SkipValidation, model_validator
from starlette.requests import Request
from starlette.responses import Response

from pipeline.compat.parameters import sampling_from
from pipeline.gateway.handlers import Flag, Gateway, JsonRequest, TopLogprobs
from pipeline.gateway.openai import Formatter, Json, OpenAIRequest, Sent, find_token_namer, respond
from pipeline.gateway.replies import chat_logprobs
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.image_sources import is_image
from pipeline.protocol.messages import Group, ToolChoice
from pipeline.protocol.samples import Chat, ChatOptions, Sample, Sampling, Tools, content_text


def _check_messages(messages: object) -> Chat:
    """Validate chat messages, join content that is only text parts, and read vLLM's `reasoning`."""
    if not isinstance(messages, list) or not messages or not all(isinstance(turn, dict) for turn in messages):
        raise ValueError("expected a list of objects")
    for turn in messages:
        if isinstance(parts := turn.get("content"), list):
            text = content_text([part for part in parts if not is_image(part)], "\n")
            turn["content"] = parts if any(map(is_image, parts)) else text
        if turn.get("reasoning_content") is not None:  # one of our replies, which have both names
            turn.pop("reasoning", None)
        elif isinstance(turn.get("reasoning"), str):
            turn["reasoning_content"] = turn["reasoning"]
    return messages


def _check_tools(tools: Tools | None) -> Tools | None:
    for tool in tools or []:
        function = tool.get("function", tool)
        if tool.get("type", "function") != "function":
            raise ValueError(f"only functions are supported, not {tool['type']!r}")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("every function needs a name")
    return tools


def _check_tool_choice(choice: object) -> object:
    match choice:
        case None | "auto" | "none" | "required" | {"type": "function", "function": {"name": str()}}:
            return choice
    raise ValueError(
        'expected "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'
    )


Messages = Annotated[Chat, SkipValidation, BeforeValidator(_check_messages)]


class ChatFields(JsonRequest):
    """The fields that decide a chat's prompt, here and in `/tokenize`."""

    messages: Messages | None = None
    tools: Annotated[Tools | None, AfterValidator(_check_tools)] = None
    tool_choice: Annotated[str | dict[str, Any] | None, BeforeValidator(_check_tool_choice)] = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("mm_processor_kwargs", "processor_kwargs")
    )
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    continue_final_message: Flag = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_special_tokens(self) -> Self:
        if self.add_special_tokens and self.messages:
            raise ValueError("add_special_tokens: not supported with messages; the template writes its own")
        return self

    @property
    def chat_options(self) -> ChatOptions:
        """How the messages are rendered. With `tool_choice: "none"`, the model is not shown the tools."""
        variables = {
            name: value for name in ("reasoning_effort", "documents") if (value := getattr(self, name))
        }
        return ChatOptions(
            tools=None if self.tool_choice == "none" else self.tools or None,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}) or None,
            continue_final_message=self.continue_final_message,
            processor_kwargs=self.mm_processor_kwargs or None,
        )


class ChatRequest(OpenAIRequest, ChatFields):
    """The body of `/v1/chat/completions`."""

    messages: Messages
    logprobs: Flag = False
    top_logprobs: TopLogprobs = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if (calls := self.calls) and calls.required:
            names = [tool.get("function", tool)["name"] for tool in self.tools or []]
            if not names:
                raise InvalidRequest("tool_choice: a call is required, and there are no tools")
            if calls.name not in (None, *names):
                raise InvalidRequest(f"tool_choice: no tool is named {calls.name!r:.80}")
        if self.add_generation_prompt == self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt: must be false with continue_final_message, and else true"
            )
        self.logprobs |= bool(self.top_logprobs)
        return self

    @property
    def calls(self) -> ToolChoice | None:
        """The tool calls that the reply may have, or None if the model is free."""
        name = self.tool_choice["function"]["name"] if isinstance(self.tool_choice, dict) else None
        required = name is not None or self.tool_choice == "required"
        parallel = self.parallel_tool_calls is not False
        if required or (not parallel and self.chat_options.tools):
            return ToolChoice(required=required, name=name, parallel=parallel)
        return None

    def sampling(self) -> Sampling:
        """Return the request's sampling parameters. Raises `InvalidRequest` for those that we do not have."""
        return sampling_from(self.parameters, max_tokens=limits.TOKENS, top_logprobs=self.top_logprobs or 0)


class ChatFormatter(Formatter):
    """Builds the reply of `/v1/chat/completions`, from a sample's parsed `reply` or else from its text."""

    opens_with_role = True

    def _kind(self) -> str:
        return "chat.completion.chunk" if self.request.stream else "chat.completion"

    def _body(self, choices: Iterator[Json], group: Group, sent: Sent) -> Json:
        return super()._body(choices, group, sent) | self._prompt_ids(group, sent)

    def _content(self, group: Group, sample: Sample, sent: Sent) -> Json:
        reply = sample.reply or {"content": sample.text or ""}
        content: Json = {}
        if self.request.stream:
            message = content["delta"] = _delta(reply, sent)
        else:
            message = content["message"] = {"role": "assistant", **reply}
        if "reasoning_content" in message:  # SGLang's name
            message["reasoning"] = message["reasoning_content"]  # vLLM's
        if "tool_calls" in reply and sample.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        if self._name_token:
            content["logprobs"] = chat_logprobs(sample, len(sent.token_ids), self._name_token)
        return content


def _delta(reply: dict[str, Any], sent: Sent) -> Json:
    """Build the part of a message that has not been `sent`. Tool calls come whole, in the last chunk."""
    delta: Json = {} if sent.opened else {"role": "assistant"}
    if reasoning := sent.new_text("reasoning_content", reply.get("reasoning_content")):
        delta["reasoning_content"] = reasoning
    delta["content"] = sent.new_text("content", reply.get("content"))
    if calls := reply.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    return delta


async def chat_completions(gateway: Gateway, http: Request) -> Response:
    """Write the next turn of a chat."""
    request = ChatRequest.parse(await gateway.read_json(http))
    sampling = request.sampling()
    options = request.chat_options
    worker = (await gateway.client.workers("generate"))[0]
    parse_replies = bool(options.tools or sampling.skip_special_tokens)
    by_id = request.return_tokens_as_token_ids
    name_token = await find_token_namer(worker, gateway.config, by_id=by_id) if request.logprobs else None
    formatter = ChatFormatter(request, worker.model or "", name_token)
    job = {"parse_replies": parse_replies, "tool_choice": request.calls, **vars(options)}
    return await respond(gateway, http, formatter, [request.messages], sampling, **job)
