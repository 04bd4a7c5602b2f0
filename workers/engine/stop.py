"""Decides when a sample ends and what its text is, also while it grows. Stop strings cut only the text."""

from pipeline.protocol.samples import Sampling
from workers.engine.protocol import FinishReason
from workers.text.protocol import UNKNOWN, TokenizerLike


class StopChecker:
    """Applies the stop tokens, stop strings and length limit of one request to any of its samples."""

    def __init__(self, tokenizer: TokenizerLike, prompt_ids: list[int], sampling: Sampling) -> None:
        self.tokenizer = tokenizer
        self.prompt_ids = prompt_ids
        self.strings = sampling.stop
        self._special = not sampling.skip_special_tokens
        self.stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            self.stop_ids |= tokenizer.stop_ids
        self.max_tokens = min(sampling.max_tokens, tokenizer.max_model_len - len(prompt_ids))
        # A token has at least one byte, so a stop string that has just ended lies within so many tokens.
        self._tail_tokens = max((len(stop.encode()) + 1 for stop in sampling.stop), default=0)
        # A token can complete a stop string only if its text has one of these.
        self._last_characters = {stop[-1] for stop in sampling.stop} | {UNKNOWN}
        self._token_texts = tokenizer.token_texts

    def finish_reason(self, token_ids: list[int]) -> FinishReason | None:
        """Return why the sample ends with its last token, or None if it goes on. Call it for each token."""
        token = token_ids[-1]
        if token in self.stop_ids:
            return "stop"
        if (
            self.strings
            and not self._last_characters.isdisjoint(self._token_texts[token])
            and self._tail_has_stop_string(token_ids)
        ):
            return "stop"
        return "length" if len(token_ids) >= self.max_tokens else None

    def text(self, token_ids: list[int]) -> str | None:
        """Decode a sample, without its stop token and cut before its first stop string."""
        if token_ids and token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        text = self.decode(token_ids, self.prompt_ids)
        if not text:
            return text
        end = min((text.find(stop) for stop in self.strings if stop in text), default=len(text))
        return text[:end]

    def decode(self, token_ids: list[int], after: list[int]) -> str | None:
        """Decode part of a sample, with all special tokens if the request asks for them."""
        return self.tokenizer.decode(token_ids, after, special=self._special)

    def _tail_has_stop_string(self, token_ids: list[int]) -> bool:
        tail_ids = token_ids[-self._tail_tokens :]
        tail = "".join(map(self._token_texts.__getitem__, tail_ids))
        if self._has_stop_string(tail):
            return True
        if UNKNOWN not in tail:
            return False
        start = len(token_ids) - self._tail_tokens
        before = token_ids[start - 1 : start] if start > 0 else self.prompt_ids
        return self._has_stop_string(self.tokenizer.decode(tail_ids, before, special=True) or "")

    def _has_stop_string(self, text: str) -> bool:
        return any(map(text.__contains__, self.strings))


class TextStream:
    """Gives one sample's text in pieces that no later token can change, in time linear in its length.

    It holds back an incomplete character, and whatever may be the start of a stop string.
    """

    def __init__(self, stop: StopChecker, num_sent: int = 0) -> None:
        """The client already has the first `num_sent` characters."""
        self._stop = stop
        self._num_sent = num_sent
        self._max_held = max(map(len, stop.strings), default=1) - 1
        self._held = ""  # the end of the text so far
        self._held_from = 0  # its offset in the text
        self._num_decoded = 0  # tokens
        self._context_from = 0  # the first token of the last piece, which starts at a whole character

    def read(self, token_ids: list[int], finished: bool) -> str:
        """Return the text that is new since the last call, given all of the sample's tokens."""
        if finished:
            new = (self._stop.text(token_ids) or "")[self._num_sent :]
        else:
            self._held += self._decode_new(token_ids)
            if any(string in self._held for string in self._stop.strings):
                return ""  # the text will be cut here
            num_stable = max(0, len(self._held) - self._max_held)
            new = self._held[self._num_sent - self._held_from : num_stable]
            self._held = self._held[num_stable:]
            self._held_from += num_stable
        self._num_sent += len(new)
        return new

    def _decode_new(self, token_ids: list[int]) -> str:
        """Decode the new tokens behind the last piece, without which they could lose a leading space."""
        decode = self._stop.decode
        after = [] if self._context_from else self._stop.prompt_ids
        context = decode(token_ids[self._context_from : self._num_decoded], after) or ""
        new = (decode(token_ids[self._context_from :], after) or "")[len(context) :]
        if not new or new.endswith(UNKNOWN):
            return ""
        self._context_from, self._num_decoded = self._num_decoded, len(token_ids)
        return new
