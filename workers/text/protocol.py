"""What engines and roles need of a tokenizer. Imports no transformers."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pipeline.protocol.errors import PromptTooLong
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.samples import DEFAULT_CHAT_OPTIONS, Chat, ChatOptions
from workers.text.response_templates import ResponseTemplate

if TYPE_CHECKING:
    from workers.text.images import Images

UNKNOWN = "\N{REPLACEMENT CHARACTER}"

_PIECE_CHARS = 1 << 14
_OVERLAP_CHARS = 1 << 10  # more than any token has


class TokenTexts(dict[int, str]):
    """Maps a token to the text that it adds to a sample, and decodes each token only once.

    `UNKNOWN` stands for text that depends on the neighbouring tokens, as part of a character does.
    """

    def __init__(self, decode_token: Callable[[int], str]) -> None:
        self._decode_token = decode_token

    def __missing__(self, token: int) -> str:
        text = self[token] = self._decode_token(token)
        return text


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """An image in a sequence. `start` to `end` are its placeholders, and any markers between them."""

    key: bytes  # equal for spans with the same pixels: a hash of the file and of `processor_kwargs`
    start: int
    end: int
    file: bytes = field(repr=False)
    processor_kwargs: dict[str, Any] | None = None


class TokenizerLike(Protocol):
    """Converts between text and ids, and states which ids and lengths the model takes."""

    vocab_size: int
    max_model_len: int
    stop_ids: set[int]
    fingerprint: str | None  # equal for tokenizers with the same vocabulary
    template_fingerprint: str | None  # equal for those that also give each prompt the same ids
    token_texts: TokenTexts
    images: "Images"

    def encode_prompt(
        self, prompt: str | Chat, options: ChatOptions = DEFAULT_CHAT_OPTIONS, files: ImageFiles | None = None
    ) -> list[int]:
        """Encode a whole prompt, with the special tokens or the chat template that the model expects."""

    def render_chat(self, messages: Chat, options: ChatOptions, add_generation_prompt: bool = True) -> str:
        """Return a chat as text for `encode`, or raise `InvalidRequest` for what the template would lose.

        The text ends where the model goes on: in a new turn, or with `continue_final_message` in the last
        one. Without `add_generation_prompt`, it ends after the last turn, which is closed.
        Each image is an `image_mark`, and text that has one is for `images.expand`.
        """

    def encode(self, text: str) -> list[int]:
        """Encode text without adding special tokens."""

    def decode(self, ids: list[int], after: list[int], special: bool = False) -> str | None:
        """Return the text that `ids` add to the ids `after`, or None if the model has no tokenizer.

        Unless `special` is set, special tokens are left out, but for those around reasoning and tool calls.
        """

    def definition(self) -> tuple[str, int]:
        """Return the text of `tokenizer.json` and the number of its ids, or raise `InvalidRequest`."""

    def response_template(self, chat_template: str | None = None) -> ResponseTemplate | None:
        """Return how replies are marked up, or None if they are plain text.

        The user's template comes first, then one that fits the job's `chat_template`, then the model's.
        Raises `InvalidRequest` if the model's own is needed and is not usable.
        """

    def use_response_template(self, template: ResponseTemplate) -> None:
        """Set the user's response template, before the first job."""


def check_text_size(encode: Callable[[str], Sized], text: str, context: int) -> None:
    """Refuse text of over twice the context, at a cost that follows the context and not the text.

    Encoding takes hundreds of bytes for each character, so the tokens are counted piece by piece. That is
    not exact, hence the margin: only the whole text's ids say whether a shorter one fits.
    """
    if len(text) <= max(context, _PIECE_CHARS):
        return
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        overlap = text[max(start - _OVERLAP_CHARS, 0) : start]  # so that a token on a cut counts once
        count += len(encode(overlap + text[start : start + _PIECE_CHARS])) - len(encode(overlap))
        if count > 2 * context + _OVERLAP_CHARS:
            raise PromptTooLong(
                f"{len(text):,} characters, far more than the model's context of {context} tokens"
            )
