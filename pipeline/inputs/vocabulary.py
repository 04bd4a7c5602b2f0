"""Gives the bytes and the name of single tokens, from a model's `tokenizer.json` and without transformers."""

import hashlib
import json
import re
from collections.abc import Container, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.protocol.errors import InvalidRequest

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a visible byte as its Latin-1 character, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_INVISIBLE)}


class Token(NamedTuple):
    """One token of a vocabulary."""

    name: str
    data: bytes | None = None  # what it adds to a text; None if that is not known
    special: bool = False


class Vocabulary(dict[int, Token]):
    """Maps an id to its `Token`, and looks each up only once. `tokenizer` is a `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._decoder = repr(tokenizer.decoder)
        self._prefix = tokenizer.encode("a", add_special_tokens=False).ids

    def __missing__(self, id: int) -> Token:
        if added := self._added.get(id):
            token = Token(added.content, added.content.encode(), added.special)
        elif (piece := self._tokenizer.id_to_token(id)) is None:  # embeddings are often padded
            token = Token(id_name(id))
        else:
            data = self._bytes(id, piece)
            token = Token(_name(data), data)
        self[id] = token
        return token

    @cached_property
    def fingerprint(self) -> str:
        """What a group's `tokenizer` is if its ids belong to this vocabulary."""
        return fingerprint(self._tokenizer.get_vocab(), self._added)

    def decode(self, ids: list[int]) -> str:
        """Return the text of a whole prompt, with its special tokens."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _bytes(self, id: int, piece: str) -> bytes:
        if "ByteLevel" in self._decoder and set(piece) <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if "ByteFallback" in self._decoder and (match := _BYTE_FALLBACK.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoded alone, a token could lose its leading space.
        return self.decode([*self._prefix, id]).partition("a")[2].encode()


def fingerprint(ids: Mapping[str, int], added: Container[int]) -> str:
    """Hash a vocabulary, without the added tokens: a base model and its fine-tunes often differ there."""
    tokens = sorted((token, id) for token, id in ids.items() if id not in added)
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:12]


def id_name(id: int) -> str:
    """Return vLLM's name for a token that is given by its id."""
    return f"token_id:{id}"


def _name(data: bytes) -> str:
    """Return a token's text, or if it holds part of a character, its bytes as OpenAI writes them."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


@lru_cache(maxsize=4)
def load_vocabulary(model: str) -> Vocabulary | None:
    """Load the vocabulary of a model's `tokenizer.json`. Returns None if it does not load."""
    from tokenizers import Tokenizer

    try:
        adapter_config = Path(model, "adapter_config.json")
        if adapter_config.exists() and not Path(model, "tokenizer.json").exists():
            model = json.loads(adapter_config.read_bytes())["base_model_name_or_path"]
        if Path(model).is_dir():
            return Vocabulary(Tokenizer.from_file(str(Path(model, "tokenizer.json"))))
        return Vocabulary(Tokenizer.from_pretrained(model))
    except Exception:  # the library raises no narrower class
        return None


def require_vocabulary(model: str) -> Vocabulary:
    """Load the vocabulary that a user named, or raise `InvalidRequest`."""
    vocabulary = load_vocabulary(model)
    if vocabulary is None:
        raise InvalidRequest(f"cannot load the tokenizer.json of {model!r}")
    return vocabulary


def local_vocabulary(model: str) -> Vocabulary | None:
    """Load a vocabulary from a model's folder or from the hub's cache, without the network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        file = Path(model, "tokenizer.json")
        found = str(file) if file.exists() else try_to_load_from_cache(model, file.name)
    except (OSError, ValueError):  # it is neither a path nor a name on the hub
        return None
    return load_vocabulary(str(Path(found).parent)) if isinstance(found, str) else None
