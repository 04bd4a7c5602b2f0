"""The reference role: scores each sample under a frozen model."""

import asyncio

from pipeline.protocol.arrays import as_list
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Sample, Sampling, Scores
from pipeline.protocol.stages import reference_stage
from pipeline.protocol.status import WorkerInfo
from pipeline.serving.role import JobContext, Role
from workers.engine.protocol import ModelInput, Scorer
from workers.text.protocol import ImageSpan
from workers.validation import (
    check_ids,
    check_length,
    drop_if_uniform,
    encode_completion,
    encode_prompt,
    prompt_input,
    sequence_spans,
    text_settings,
)


class Reference(Role[Group]):
    """Fills each sequence's `ref_logprobs`, or with a `name` its `scores[name]`, at the job's temperature."""

    job_type = Group

    def __init__(self, engine: Scorer, name: str | None = None) -> None:
        self.stage = reference_stage(name)
        self._name = name
        self._engine = engine
        self._num_preparing = 0  # jobs whose images are being read, which the engine does not count yet

    async def handle(self, job: Group, context: JobContext) -> Group:
        try:
            return await self._score(job)
        except InvalidRequest as error:
            if not self._name:
                raise
            raise type(error)(f"teacher {self._name!r} ({self.report().model}): {error}") from None

    async def _score(self, job: Group) -> Group:
        tokenizer = self._engine.tokenizer
        drop_if_uniform(job)
        self._check_vocabulary(job)
        job.tokenizer = job.tokenizer or tokenizer.fingerprint  # later references must read the ids alike
        sequences = job.sequences
        if not sequences:  # every episode failed
            return job
        # The sequences of episodes lie behind `prompt_ids` as they are, even if they share none.
        if job.num_prompt_tokens or all(sequence.messages is None for sequence in sequences):
            await encode_prompt(tokenizer, job)
        for sequence in sequences:
            if not sequence.num_tokens and sequence.text:
                sequence.token_ids = await encode_completion(tokenizer, sequence.text)
            check_length(tokenizer.max_model_len, len(job.prompt_ids), sequence.num_tokens)
        # The job keeps its ids packed, so that they need not be packed again.
        completions = [as_list(sequence.peek("token_ids")) for sequence in sequences]
        for completion in completions:
            check_ids(tokenizer.vocab_size, completion)
        self._num_preparing += 1
        try:
            prompt = await prompt_input(tokenizer, job)
            images = [await sequence_spans(tokenizer, job, sequence) for sequence in sequences]
        finally:
            self._num_preparing -= 1

        top_logprobs = job.score_top_logprobs if self._name else 0
        sampling = Sampling(temperature=job.sampling.temperature, top_logprobs=top_logprobs)
        if job.prompt_ids:
            scored = await self._engine.score(prompt, completions, sampling, images)
        else:
            scored = await asyncio.gather(
                *(self._score_whole(*one, sampling) for one in zip(completions, images, strict=True))
            )
        for sequence, one in zip(sequences, scored, strict=True):
            if self._name:
                sequence.scores = {**(sequence.scores or {}), self._name: _as_scores(one)}
            else:
                sequence.ref_logprobs = one.logprobs
        return job

    def _check_vocabulary(self, job: Group) -> None:
        """Refuse ids that mean other tokens to this model. The sizes of the embeddings may differ."""
        fingerprint = self._engine.tokenizer.fingerprint
        if job.tokenizer and fingerprint and job.tokenizer != fingerprint:
            raise InvalidRequest(
                "the reference model has another tokenizer than the model that drew these ids"
            )

    async def _score_whole(self, ids: list[int], images: tuple[ImageSpan, ...], sampling: Sampling) -> Sample:
        """Score a sequence that has no prompt. Nothing predicts its first token, which gets zeros."""
        [scored] = await self._engine.score(ModelInput(ids[:1]), [ids[1:]], sampling, [images])
        scored.logprobs = [0.0, *(scored.logprobs or [])]
        if scored.top_token_ids is not None and scored.top_logprobs is not None:
            width = min(sampling.top_logprobs, self._engine.tokenizer.vocab_size)
            scored.top_token_ids.insert(0, [0] * width)
            scored.top_logprobs.insert(0, [0.0] * width)
        return scored

    def free_slots(self, held: int) -> int:
        return max(self._engine.free_slots() - self._num_preparing, 0)

    async def run(self) -> None:
        await self._engine.run()

    def report(self) -> WorkerInfo:
        text = text_settings(self._engine.tokenizer)
        return self._engine.report() | WorkerInfo(
            chat_template=text.chat_template, stop_tokens=text.stop_tokens
        )


def _as_scores(scored: Sample) -> Scores:
    """Take an engine's columns as they are. Validating millions of numbers would block the event loop."""
    return Scores.model_construct(
        logprobs=scored.logprobs or [], top_token_ids=scored.top_token_ids, top_logprobs=scored.top_logprobs
    )
