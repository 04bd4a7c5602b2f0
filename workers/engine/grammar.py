"""Holds samples to a JSON schema, a regex, choices or a grammar, with llguidance.

A constraint starts after the thinking, and a sample can take a stop token only where its answer is complete.
A matcher's state follows from the prompt and the sample's tokens alone, so any worker can rebuild it.
"""

import asyncio
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np

from pipeline.protocol.errors import InvalidRequest, WorkerError
from pipeline.protocol.samples import CONSTRAINTS, Sampling
from pipeline.runtime.extras import require
from workers.engine.protocol import EngineRequest
from workers.engine.stop import StopChecker
from workers.text.lark import answer_rule
from workers.text.protocol import TokenizerLike
from workers.text.replies import thinking_after

_RULE_TEMPERATURE = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[.*\btemperature\s*=", re.MULTILINE)
_GAP = "\n\n"  # what models write between their thinking and their answer

# llguidance bounds the work for one token. These bound a job's processor time over many.
_SECONDS_PER_TOKEN = 0.005
_SPARE_SECONDS = 1.0

# Forcing would spell out all the text that must come next, and no limit applies to that.
_OPTIONS = '\n%llguidance {"no_forcing": true}'

# A long chain of rules overflows llguidance's stack, and a thread cannot be stopped. So a process compiles
# each grammar first, on a smaller stack than our threads have. It turns GBNF into Lark too, and prints that.
_COMPILE_SECONDS = 2  # of processor time, so that a busy host fails no job
_TRIAL = f"""
import resource, sys
from concurrent.futures import ThreadPoolExecutor
from threading import stack_size
from llguidance import LLMatcher, gbnf_to_lark

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({_COMPILE_SECONDS}, {_COMPILE_SECONDS + 1}))
try:
    lark = gbnf_to_lark.any_to_lark(sys.stdin.buffer.read().decode())
except Exception as error:
    print(error)
    sys.exit(3)
stack_size(1 << 20)
ThreadPoolExecutor().submit(LLMatcher.validate_grammar, LLMatcher.grammar_from_lark(lark)).result()
sys.stdout.buffer.write(lark.encode())
"""

_compilers = ThreadPoolExecutor(4, "grammar")  # not the loop's own threads, which encode other jobs' prompts
_vocabulary_lock = Lock()


async def build_matchers(tokenizer: TokenizerLike, request: EngineRequest) -> dict[int, "Matcher"]:
    """Return a matcher for each sample, behind its tokens so far, if the request has a constraint."""
    name = next((name for name in CONSTRAINTS if getattr(request.sampling, name) is not None), None)
    if name is None:
        return {}

    def build() -> dict[int, Matcher]:
        grammar = Grammar(name, tokenizer, request.prompt.token_ids, request.sampling)
        return {index: Matcher(grammar, tokens) for index, tokens in request.completions.items()}

    return await asyncio.get_running_loop().run_in_executor(_compilers, build)


class Vocabulary:
    """A tokenizer as llguidance reads it, and masks over the model's logits."""

    def __init__(self, tokenizer: TokenizerLike) -> None:
        llguidance = require("llguidance", "grammar")
        definition, num_tokens = tokenizer.definition()
        self.size = tokenizer.vocab_size
        try:
            self.tokens = llguidance.LLTokenizer(
                definition,
                n_vocab=max(self.size, num_tokens),
                eos_token=min(tokenizer.stop_ids, default=None),
            )
        except ValueError as error:
            raise InvalidRequest(f"llguidance cannot read this model's tokenizer: {error}") from None
        self.known = self.mask(range(num_tokens))  # a model may have more logits, which stand for no text
        self._overshoots: dict[bytes, list[np.ndarray]] = {}

    def mask(self, token_ids: Iterable[int]) -> np.ndarray:
        """Return the mask of these tokens: a bit for each logit, from the lowest, in whole 32-bit words."""
        bits = np.zeros(-(-self.size // 32) * 32, bool)
        bits[[token for token in token_ids if token < self.size]] = True
        return np.packbits(bits, bitorder="little")

    def overshoots(self, tag: bytes) -> list[np.ndarray]:
        """For each number of a tag's bytes that are written, mask the tokens that end it and write on."""
        if tag not in self._overshoots:
            texts = ((token, self.tokens.decode_bytes([token])) for token in range(self.size))
            enders = [(token, text) for token, text in texts if tag[-1] in text]
            self._overshoots[tag] = [
                self.mask(token for token, text in enders if (tag[:done] + text).partition(tag)[2].strip())
                for done in range(len(tag))
            ]
        return self._overshoots[tag]


_vocabulary_of: Callable[..., Vocabulary] = lru_cache(maxsize=4)(Vocabulary)


@lru_cache(maxsize=64)
def _try_grammar(grammar: str) -> tuple[str, str | None]:
    """Return a grammar as Lark, and why this process must not compile it, if there is a reason."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL], input=grammar.encode(), capture_output=True, check=False
        )
    except OSError as error:
        raise WorkerError(f"cannot start the process that tries grammars: {error}") from None
    output = trial.stdout.decode(errors="replace")
    problems = {
        0: None,
        3: f"neither Lark nor GBNF: {output.strip():.300}",
        -signal.SIGXCPU: f"too large to compile in {_COMPILE_SECONDS} s of processor time",
        **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS], "its rules refer to each other too deeply"),
    }
    if trial.returncode not in problems:
        raise WorkerError(f"the process that tries grammars ended with status {trial.returncode}")
    return output, problems[trial.returncode]


class Grammar:
    """One job's compiled constraint, and what else its samples' matchers share."""

    def __init__(
        self, name: str, tokenizer: TokenizerLike, prompt_ids: list[int], sampling: Sampling
    ) -> None:
        """`name` is the field of `sampling` that holds the constraint."""
        self._name = name
        self._spare_seconds = _SPARE_SECONDS
        self.min_tokens = sampling.min_tokens
        self.stop_ids = StopChecker(tokenizer, prompt_ids, sampling).stop_ids
        if not self.stop_ids:
            reason = "ignore_eos leaves" if sampling.ignore_eos else "the model has"
            raise self.error(f"{reason} no token to end the answer with; give stop_token_ids")
        with _vocabulary_lock:
            self.vocabulary = vocabulary = _vocabulary_of(tokenizer)
        self.stop_mask = vocabulary.mask(self.stop_ids)
        self.text_mask = vocabulary.known & ~self.stop_mask & ~vocabulary.mask(vocabulary.tokens.eos_tokens)
        self.start = self._compile(sampling)

        self.thinking = thinking = thinking_after(tokenizer, prompt_ids)
        self.opener: list[int] = vocabulary.tokens.tokenize_str(thinking.opener) if thinking else []
        self.closer = thinking.closer.encode() if thinking else b""
        self.gap: list[int] = vocabulary.tokens.tokenize_str(_GAP)
        overshoots = vocabulary.overshoots(self.closer) if thinking else []
        self.thinking_masks = [self.text_mask & ~mask for mask in overshoots]

    def error(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"{self._name}: {problem}")

    def check(self, parser: Any) -> None:
        """Raise if one of llguidance's matchers has failed."""
        if parser.is_error():
            raise self.error(parser.get_error().strip().partition("\n")[0][:300])

    def charge(self, since: float, num_tokens: int) -> None:
        """Count this thread's time against the job, which earns some for each token."""
        earned = num_tokens * _SECONDS_PER_TOKEN - (time.thread_time() - since)
        self._spare_seconds = min(self._spare_seconds + earned, _SPARE_SECONDS)
        if self._spare_seconds < 0:
            raise self.error(f"too slow, at over {_SECONDS_PER_TOKEN * 1000:g} ms a token; simplify it")

    def _compile(self, sampling: Sampling) -> Any:
        llguidance = require("llguidance", "grammar")
        lark, problem = _try_grammar(sampling.grammar or f"start: {answer_rule(sampling)}")
        if problem:
            raise self.error(problem)
        if _RULE_TEMPERATURE.search(lark):
            raise self.error("a rule's own temperature is not supported")
        parser = llguidance.LLMatcher(
            self.vocabulary.tokens,
            llguidance.LLMatcher.grammar_from_lark(lark + _OPTIONS),
            log_level=0,
            limits=llguidance.LLParserLimits(verbose_errors=False),
        )
        self.check(parser)
        if warnings := parser.get_grammar_warnings():  # of what it would ignore
            raise self.error(warnings[0][:300])
        parser.compute_bitmask()  # here, so that every copy starts with what this builds
        self.check(parser)
        return parser


class Matcher:
    """Says which tokens one sample may take next. Its methods raise `InvalidRequest` to fail the job.

    The tag that opens the thinking, and the gap behind the thinking, are each a *lead*: tokens that may come
    before the answer. A lead that the constraint itself allows is part of the answer.
    """

    def __init__(self, grammar: Grammar, token_ids: Iterable[int] = ()) -> None:
        self._grammar = grammar
        self._num_tokens = 0
        self._allowed: np.ndarray | None = None
        self._has_thought = is_open = bool(grammar.thinking and grammar.thinking.is_open)
        self._thought = b"" if is_open else None  # the end of the thinking, while that goes on
        self._lead = [] if is_open else grammar.opener  # what is left of it
        self._parser: Any = None if is_open else grammar.start.deep_copy()  # None outside the answer
        for token in token_ids:
            self.advance(token)

    def allowed(self) -> np.ndarray:
        """Return the next token's mask, as `Vocabulary.mask` lays it out. It is never empty."""
        if self._allowed is None:
            since = time.thread_time()
            self._allowed = (
                self._answer_mask() if self._thought is None else self._thinking_mask(self._thought)
            )
            self._grammar.charge(since, 0)
        return self._allowed

    def advance(self, token: int) -> None:
        """Take the sample's next token."""
        grammar = self._grammar
        since = time.thread_time()
        self._num_tokens += 1
        self._allowed = None
        if self._thought is not None:
            self._think(self._thought + grammar.vocabulary.tokens.decode_bytes([token]))
        elif self._lead and token == self._lead[0]:
            self._follow_lead(token)
        elif self._parser is None:
            raise grammar.error(f"the token {token} is not allowed at position {self._num_tokens - 1}")
        elif token not in grammar.stop_ids:
            self._lead = []
            self._parser.consume_token(token)
            grammar.check(self._parser)
        grammar.charge(since, 1)

    def _think(self, text: bytes) -> None:
        grammar = self._grammar
        self._thought = text[-len(grammar.closer) :]
        if grammar.closer in text:
            self._thought, self._lead, self._parser = None, grammar.gap, grammar.start.deep_copy()

    def _follow_lead(self, token: int) -> None:
        self._lead = self._lead[1:]
        if self._parser and not self._parser.try_consume_tokens([token]):
            self._parser = None
        if self._has_thought:  # the answer may start anywhere in the gap
            self._parser = self._parser or self._grammar.start.deep_copy()
        elif not self._lead and not self._parser:
            self._thought, self._has_thought = b"", True

    def _thinking_mask(self, thought: bytes) -> np.ndarray:
        closer = self._grammar.closer
        done = max(length for length in range(len(closer)) if thought.endswith(closer[:length]))
        return self._grammar.thinking_masks[done]

    def _answer_mask(self) -> np.ndarray:
        grammar, parser = self._grammar, self._parser
        mask = np.zeros_like(grammar.text_mask)
        is_complete = bool(parser and parser.is_accepting())
        if parser and not parser.is_stopped():
            mask = np.frombuffer(parser.compute_bitmask(), np.uint8, len(mask)) & grammar.text_mask
        if parser:
            grammar.check(parser)
        if self._lead:
            mask[self._lead[0] >> 3] |= 1 << (self._lead[0] & 7)
        if is_complete and (self._num_tokens >= grammar.min_tokens or not mask.any()):
            mask |= grammar.stop_mask
        if not mask.any():
            raise grammar.error("the answer cannot go on without a stop token, and is not complete")
        return mask
