"""Converts between text and ids with a model's own tokenizer."""

import hashlib
import json
from typing import Any

from transformers import AutoTokenizer

from pipeline.inputs.vocabulary import fingerprint
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.samples import DEFAULT_CHAT_OPTIONS, Chat, ChatOptions
from workers.model.checkpoint import architecture
from workers.model.checkpoint.architecture import one_line
from workers.text.chat import ChatRenderer
from workers.text.images import Images, marked_hashes
from workers.text.processor import find_file, has_towers, load_processor, processor_files
from workers.text.protocol import UNKNOWN, TokenTexts
from workers.text.response_templates import ResponseTemplate, infer_response_template, markup_tokens

_DECODE_CONTEXT = 4  # tokens before the new ones that are decoded with them
_PROBE = "Unsplittable words, aren't they?\n\n  x = [12.5] </end>"


class Tokenizer:
    """A checkpoint's tokenizer, as a `TokenizerLike`. Without tokenizer files, it still serves ids."""

    def __init__(self, name: str, *, config: Any = None, loaded: Any = None) -> None:
        """A trainer passes the `config` and the `loaded` tokenizer or processor that it already has."""
        self._name = name
        self._problem = "its folder has no tokenizer files"
        self._loaded: Any = None
        config = config or architecture.load_config(name)
        processor = loaded if hasattr(loaded, "image_processor") else None
        try:
            loaded = processor.tokenizer if processor else loaded or load_tokenizer(config)
        except Exception as error:
            self._problem = one_line(error)
        else:
            if loaded and has_vocabulary(loaded):
                self._loaded = loaded

        self.vocab_size: int = config.get_text_config().vocab_size
        self.max_model_len = architecture.max_model_len(config)
        self.images = Images(lambda: processor or load_processor(config), name, self.max_model_len)
        self._chat = ChatRenderer(self._loaded, name, self.images)
        self.stop_ids = architecture.stop_ids(config)
        if self._loaded and self._loaded.eos_token_id is not None:
            self.stop_ids.add(self._loaded.eos_token_id)
        self.fingerprint = None
        self.template_fingerprint = None
        self._users_template: ResponseTemplate | None = None
        self._own_template: ResponseTemplate | None = None
        self._own_template_problem: str | None = None
        if self._loaded:
            self.fingerprint = fingerprint(self._loaded.get_vocab(), self._loaded.added_tokens_decoder)
            self.template_fingerprint = _template_fingerprint(self._loaded, config)
            try:
                self._own_template = _own_response_template(self._loaded)
            except ValueError as error:
                self._own_template_problem = one_line(error)
        self._skipped_ids = self._find_skipped_ids() if self._loaded else None
        self.token_texts = TokenTexts(self._decode_token if self._texts_add_up() else lambda _: UNKNOWN)

    def encode_prompt(
        self, prompt: str | Chat, options: ChatOptions = DEFAULT_CHAT_OPTIONS, files: ImageFiles | None = None
    ) -> list[int]:
        """Encode text or a chat. Text that opens with a special token gets no second BOS."""
        tokenizer = self._require_loaded()
        if isinstance(prompt, str):
            bare = self.encode(prompt)
            first = tokenizer.added_tokens_decoder.get(bare[0]) if bare else None
            return bare if first and first.special else list(tokenizer.encode(prompt))
        if marked_hashes(text := self.render_chat(prompt, options)):
            return self.images.expand(text, files or {}, options.processor_kwargs)[0]
        return self.encode(text)

    def render_chat(self, messages: Chat, options: ChatOptions, add_generation_prompt: bool = True) -> str:
        """Return a chat as text for `encode`. See `TokenizerLike`."""
        self._require_loaded()
        return self._chat.render(messages, options, add_generation_prompt)

    def encode(self, text: str) -> list[int]:
        """Encode text without adding special tokens."""
        return list(self._require_loaded().encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int], after: list[int], special: bool = False) -> str | None:
        """Return the text that `ids` add to `after`. Decoded alone, they could lose a leading space."""
        if self._loaded is None:
            return None
        context = after[-_DECODE_CONTEXT:]
        if not special and (skipped := self._skipped_ids) is not None:
            context, ids = ([id for id in part if id not in skipped] for part in (context, ids))
        before, whole, alone = self._loaded.batch_decode(
            [context, context + ids, ids],
            skip_special_tokens=not special and self._skipped_ids is None,
            clean_up_tokenization_spaces=False,
        )
        return str(whole[len(before) :] if whole.startswith(before) else alone)

    def definition(self) -> tuple[str, int]:
        """Return the text of `tokenizer.json` and the number of its ids."""
        if (backend := getattr(self._require_loaded(), "backend_tokenizer", None)) is None:
            raise InvalidRequest(f"a constraint needs a tokenizer.json, which {self._name} lacks")
        return backend.to_str(), max(backend.get_vocab().values()) + 1

    def response_template(self, chat_template: str | None = None) -> ResponseTemplate | None:
        """Return how replies are marked up. See `TokenizerLike`."""
        if self._own_template_problem and not self._users_template:
            raise InvalidRequest(
                f"the replies of {self._name} cannot be parsed, as its response template is not usable "
                f"({self._own_template_problem}); start the workers with --response-template"
            )
        if chat_template and self._loaded and not self._users_template:
            return _inferred_response_template(self._loaded, chat_template) or self._own_template
        return self._users_template or self._own_template

    def use_response_template(self, template: ResponseTemplate) -> None:
        self._require_loaded()
        self._users_template = template
        self._skipped_ids = self._find_skipped_ids()

    def _find_skipped_ids(self) -> set[int] | None:
        """Return the special tokens that a sample's text leaves out, or None if that is all of them."""
        special = {
            token.content: id for id, token in self._loaded.added_tokens_decoder.items() if token.special
        }
        special |= zip(self._loaded.all_special_tokens, self._loaded.all_special_ids, strict=False)
        template = self._users_template or self._own_template
        kept = {special[token] for token in markup_tokens(special, template)} - self.stop_ids
        return set(special.values()) - kept if kept else None

    def _decode_token(self, token: int) -> str:
        return self.decode([token], after=[token], special=True) or ""

    def _texts_add_up(self) -> bool:
        """Return whether the texts of single tokens join into the whole. Not so where they mark word ends."""
        ids = self.encode(_PROBE) if self._loaded else []
        return "".join(map(self._decode_token, ids[1:])) == self.decode(ids[1:], ids[:1], special=True)

    def _require_loaded(self) -> Any:
        if self._loaded is None:
            raise InvalidRequest(f"{self._name} cannot handle text, so send ids: {self._problem}")
        return self._loaded


def load_tokenizer(config: Any) -> Any:
    """Load a checkpoint's transformers tokenizer. An adapter that has none uses its base model's."""
    name = config.name_or_path
    base = architecture.base_name(name)
    if name != base and not (find_file(name, "tokenizer_config.json") or find_file(name, "tokenizer.json")):
        name = base
    tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    # A multimodal checkpoint may keep its template in the processor's file alone.
    if not tokenizer.chat_template and (file := find_file(base, "chat_template.json")):
        tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def has_vocabulary(tokenizer: Any) -> bool:
    """False for the tokenizer of special tokens alone that transformers may make up when it has no files."""
    return len(tokenizer) > len(tokenizer.all_special_tokens) + 2


def _template_fingerprint(tokenizer: Any, config: Any) -> str:
    """Hash what decides a prompt beside the vocabulary: the template, special tokens and the processor."""
    added = tokenizer.get_added_vocab()
    parts = [tokenizer.chat_template, added, tokenizer.special_tokens_map, tokenizer.encode(_PROBE)]
    if has_towers(config):
        parts += [file.read_bytes().hex() for file in processor_files(config)[1]]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def _own_response_template(tokenizer: Any) -> ResponseTemplate | None:
    """Return the checkpoint's response template, unless one that fits its chat template replaces it.

    Raises `ValueError` if the checkpoint's is not usable, and we do not know the model's format either.
    """
    chat_template = tokenizer.chat_template or ""
    if isinstance(chat_template, dict):  # one by each name, such as `default` and `tool_use`
        chat_template = "".join(chat_template.values())
    inferred = _inferred_response_template(tokenizer, chat_template)
    if not (spec := getattr(tokenizer, "response_template", None)):
        return inferred
    try:
        own = ResponseTemplate(spec)
    except ValueError:
        if inferred and inferred.has_calls:
            return inferred
        raise
    return inferred if inferred and inferred.replaces(own) else own


def _inferred_response_template(tokenizer: Any, chat_template: str) -> ResponseTemplate | None:
    has_think_token = tokenizer.convert_tokens_to_ids("</think>") not in (None, tokenizer.unk_token_id)
    return infer_response_template(chat_template, has_think_token=has_think_token)
