"""Speculative decoding with n-gram drafts from a sample, its prompt and its siblings.

Each draft token is one more row of a decode step, as a one-token chunk behind its sequence, so a backend and
its CUDA graphs see an ordinary step. A token's noise depends only on its position. So a draft is accepted
exactly when it equals the sampled token, and the sample is the one that it would have been without drafts.

Drafts take the rows that give the most tokens a second, by measured step times and acceptance rates. When
they have cost more time than they saved, the drafter rests: it then indexes nothing and proposes nothing.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from heapq import heappop, heappush
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from workers.engine.protocol import TokenStream
from workers.engine.sequences import EngineSequence, GeneratingSequence

_MATCH_LENGTHS = (8, 4, 2, 1)  # in the order in which they are looked up
_MAX_DEPTH = 8  # draft tokens behind one sequence
_MIN_CHANCE = 0.1  # a less likely draft is not worth the host's time, even if its row is free
_MIN_SPEEDUP = 1.02  # that drafts must promise for a step, since a smaller one may be noise
_CATCH_UP_TOKENS = 256  # old tokens that one step indexes, beside the new ones
_MAX_NGRAMS = 1 << 21  # in all indexes, about 150 MB. Then they begin again from the newest tokens.
_RATE_WINDOW = 128  # an acceptance rate follows about so many drafts

# The drafter's credit is counted in steps without drafts.
_ALLOWANCE = 0.005  # what each step gives it for trying drafts that do not pay
_FIRST_CREDIT = 2.0
_MAX_CREDIT = 8.0

_TIMINGS = 31  # of each kind of step, so that a short stall does not move their median
_TIMINGS_LAST = 512  # steps. Then all are measured anew, since longer contexts make a row dearer.
_PACE_RATE = 0.5  # how far the pace follows one timing


class Draft(NamedTuple):
    """One row of a step. It follows the tokens that its sequence had before the step, and then `tokens`."""

    sequence: GeneratingSequence
    tokens: list[int]  # the drafted prefix, whose last token is the row's input
    position: int  # of that token
    match_length: int  # of the n-gram that predicted it


class NgramIndex:
    """The token that last followed each n-gram in a prompt and its samples.

    An n-gram is known only by its hash, since a collision costs no more than a rejected draft.
    """

    def __init__(self, sequences: Sequence[EngineSequence]) -> None:
        self._next_token: dict[int, int] = {}
        self._num_indexed = {sequence: sequence.fork_position + 1 for sequence in sequences}
        self._num_indexed.update(dict.fromkeys(sequences[:1], 0))  # the first one brings the prompt

    def __len__(self) -> int:
        return len(self._next_token)

    def clear(self) -> None:
        """Forget the tokens that were indexed so far."""
        self._next_token.clear()

    def update(self, budget: int) -> int:
        """Index at most `budget` more tokens. Returns what is left of the budget."""
        for sequence, start in self._num_indexed.items():
            tokens = sequence.token_ids
            self._num_indexed[sequence] = end = min(len(tokens), start + budget)
            budget -= end - start
            for position in range(start, end):
                context = tuple(tokens[max(0, position - _MATCH_LENGTHS[0]) : position])
                for length in _MATCH_LENGTHS:
                    self._next_token[hash(context[-length:])] = tokens[position]
        return budget

    def predict(self, context: tuple[int, ...]) -> tuple[int, int] | None:
        """Return the token that followed the longest known end of `context`, and that end's length."""
        for length in _MATCH_LENGTHS:
            if (token := self._next_token.get(hash(context[-length:]))) is not None:
                return token, length
        return None


class StepCosts:
    """The time of a decode step, by its rows and by whether the drafter was awake for it.

    Timings are kept relative to the machine's current pace, so that old ones compare with new ones.
    """

    def __init__(self) -> None:
        self._forget()

    def get(self, rows: int, awake: bool) -> float | None:
        """Return the seconds that such a step takes, or None until it has been timed twice."""
        median = self._medians.get((rows, awake))
        return median and median * self._pace

    def add(self, rows: int, awake: bool, seconds: float) -> None:
        """Note the time of a step."""
        self._age += 1
        if self._age > _TIMINGS_LAST:
            self._forget()
        if expected := self.get(rows, awake):
            self._pace *= min(max(seconds / expected, 0.5), 2) ** _PACE_RATE
        timings = self._timings[rows, awake]
        timings.append(seconds / self._pace)
        if len(timings) > 1:
            self._medians[rows, awake] = median_low(timings)

    def _forget(self) -> None:
        self._timings: dict[tuple[int, bool], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._medians: dict[tuple[int, bool], float] = {}
        self._pace = 1.0
        self._age = 0


class Drafter:
    """Proposes the drafts of each decode step, and learns from the step how many rows to give them."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._indexes: dict[TokenStream, NgramIndex] = {}
        self._costs = StepCosts()
        self._credit = _FIRST_CREDIT
        self._rates = dict.fromkeys(_MATCH_LENGTHS, 0.0)  # of acceptance, given that of the draft before
        self._num_judged = dict.fromkeys(_MATCH_LENGTHS, 0)
        self._considered: list[Draft] | None = None  # for the running step; None if the drafter rested
        self._last_step_end = time.perf_counter()

    @contextmanager
    def serving(self, sequences: Sequence[EngineSequence], stream: TokenStream) -> Iterator[None]:
        """Keep one n-gram index for all samples of a request, for the length of the `with` block."""
        self._indexes[stream] = NgramIndex(sequences)
        try:
            yield
        finally:
            del self._indexes[stream]

    def is_awake(self, num_sequences: int) -> bool:
        """Whether it would look for drafts. It first needs the time of a step without it, to compare with."""
        return self._enabled and self._credit > 0 and bool(self._costs.get(num_sequences, awake=False))

    def propose(self, sequences: Sequence[GeneratingSequence], max_rows: int) -> list[Draft]:
        """Choose the drafts for a decode step of at most `max_rows`. Each comes after those that it needs."""
        self._considered = None
        if not self.is_awake(len(sequences)):
            return []
        if sum(map(len, self._indexes.values())) > _MAX_NGRAMS:
            for index in self._indexes.values():
                index.clear()
        budget = _CATCH_UP_TOKENS + len(sequences)
        for stream in dict.fromkeys(sequence.stream for sequence in sequences):
            budget = self._indexes[stream].update(budget)
        self._considered = []
        drafts = self._likeliest(sequences, self._considered)
        return self._fastest(len(sequences), islice(drafts, max_rows - len(sequences)))

    def step_ended(self, num_sequences: int, num_drafts: int, num_accepted: int) -> None:
        """Learn from a step whose tokens are recorded. `num_sequences` is 0 if it was not a decode step."""
        began, self._last_step_end = self._last_step_end, time.perf_counter()
        seconds = self._last_step_end - began
        considered, self._considered = self._considered, None
        if not num_sequences:
            return
        rows, awake = num_sequences + num_drafts, considered is not None
        usual = self._costs.get(num_sequences, awake=False)
        saved = 0.0
        if awake and usual:  # a median, or a bounded timing, so that one stall does not end all drafts
            cost = self._costs.get(rows, awake) or min(seconds, 2 * usual)
            saved = 1 + num_accepted / num_sequences - cost / usual
        self._credit = min(self._credit + saved + _ALLOWANCE, _MAX_CREDIT)
        self._costs.add(rows, awake, seconds)
        for draft in considered or ():
            self._judge(draft)

    def _likeliest(
        self, sequences: Sequence[GeneratingSequence], considered: list[Draft]
    ) -> Iterator[tuple[float, Draft]]:
        """Yield drafts with the chance of their acceptance, the best first. Adds all it finds to a list."""
        heap: list[tuple[float, int]] = []

        def extend(sequence: GeneratingSequence, drafted: list[int], chance: float) -> None:
            tokens_left = sequence.stop.max_tokens - len(sequence.completion)
            if len(drafted) >= min(_MAX_DEPTH, tokens_left - 1):
                return
            context = (*sequence.token_ids[-_MATCH_LENGTHS[0] :], *drafted)
            match = self._indexes[sequence.stream].predict(context)
            if match and match[0] not in sequence.stop.stop_ids:
                token, length = match
                heappush(heap, (-chance * self._rates[length], len(considered)))
                position = len(sequence.token_ids) + len(drafted)
                considered.append(Draft(sequence, [*drafted, token], position, length))

        for sequence in sequences:
            if not sequence.processor:  # whose state cannot be cut back
                extend(sequence, [], 1.0)
        while heap and (chance := -heap[0][0]) >= _MIN_CHANCE:
            draft = considered[heappop(heap)[1]]
            extend(draft.sequence, draft.tokens, chance)
            yield chance, draft

    def _fastest(self, num_sequences: int, drafts: Iterator[tuple[float, Draft]]) -> list[Draft]:
        """Choose how many drafts to verify, likeliest first, for the highest expected tokens per second.

        The first size that has no timing is taken to cost no more than the one before, so that it gets one.
        """
        cost = self._costs.get(num_sequences, awake=True)
        if not cost:
            return []
        stride = 1 << max(0, num_sequences.bit_length() - 5)  # closer sizes would differ only by noise
        seen: list[Draft] = []
        expected_tokens = float(num_sequences)
        best_count, best_speed = 0, _MIN_SPEEDUP * expected_tokens / cost
        for chance, draft in drafts:
            seen.append(draft)
            expected_tokens += chance
            if (rows := num_sequences + len(seen)) % stride == 0:
                measured = self._costs.get(rows, awake=True)
                cost = measured or cost
                if expected_tokens / cost > best_speed:
                    best_count, best_speed = len(seen), expected_tokens / cost
                if not measured:
                    break
        return seen[:best_count]

    def _judge(self, draft: Draft) -> None:
        """Update an acceptance rate if the sample has reached the draft, which need not have had a row."""
        end = draft.position + 1
        sampled = draft.sequence.token_ids[end - len(draft.tokens) : end]
        if len(sampled) == len(draft.tokens) and sampled[:-1] == draft.tokens[:-1]:
            length = draft.match_length
            self._num_judged[length] = count = min(self._num_judged[length] + 1, _RATE_WINDOW)
            self._rates[length] += ((sampled == draft.tokens) - self._rates[length]) / (count + 1)
