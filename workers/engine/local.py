"""Turns requests into sequences, for the engines that run a model in this process."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from pipeline.protocol.limits import TOKENS
from pipeline.protocol.samples import Sample, Sampling
from workers.engine.protocol import EngineRequest, ModelInput, TokenOutput, as_input
from workers.engine.samples import SampleWriter, new_sample
from workers.engine.sampling import rng_keys
from workers.engine.sequences import EngineSequence, GeneratingSequence, ScoringSequence
from workers.engine.stop import StopChecker
from workers.engine.token_stream import TokenStream
from workers.model.sampling_batch import pack_draw_parameters
from workers.text.protocol import TokenizerLike


class LocalEngine(ABC):
    """Gives each sample its random key, its stop rules and its saved tokens. A subclass runs the model."""

    tokenizer: TokenizerLike

    def generate(self, request: EngineRequest) -> AsyncGenerator[list[TokenOutput], None]:
        """Yield each step's new tokens until every sample has finished."""
        prompt_ids = request.prompt.token_ids
        stop = StopChecker(self.tokenizer, prompt_ids, request.sampling)
        keys = rng_keys(request.sampling.seed, prompt_ids, request.completions)
        stream = TokenStream(len(request.completions))
        sequences = [
            GeneratingSequence(
                model_input=request.prompt.followed_by(completion),
                fork_position=len(prompt_ids) - 1,
                next_output=len(prompt_ids) + len(completion) - 1,
                max_shared=TOKENS,
                sample_index=index,
                sampling=request.sampling,
                stream=stream,
                completion=list(completion),
                rng_key=key,
                draw_parameters=pack_draw_parameters(request.sampling, key),
                stop=stop,
            )
            for (index, completion), key in zip(request.completions.items(), keys, strict=True)
        ]
        return self._serve(sequences, stream)

    async def score(
        self, prompt: ModelInput, completions: list[list[int]], sampling: Sampling
    ) -> list[Sample]:
        """Return each completion with its logprobs."""
        prompt = as_input(prompt)
        fork = len(prompt.token_ids) - 1
        stream = TokenStream(sum(map(bool, completions)))
        sequences = [
            ScoringSequence(
                model_input=prompt.followed_by(completion[:-1]),
                fork_position=fork,
                next_output=fork,
                max_shared=fork,
                sample_index=index,
                sampling=sampling,
                stream=stream,
                completion=completion,
            )
            for index, completion in enumerate(completions)
            if completion
        ]
        writers = [SampleWriter(new_sample(sampling)) for _ in completions]
        async with aclosing(self._serve(sequences, stream)) as steps:
            async for outputs in steps:
                for output in outputs:
                    writers[output.sample_index].append(output.sampled, output.version)
        return [writer.sample for writer in writers]

    async def score_prompt(self, prompt: ModelInput, top_logprobs: int) -> Sample:
        """Return the untempered logprob of each token of the prompt but the first."""
        prompt = as_input(prompt)
        first, *rest = prompt.token_ids
        [scores] = await self.score(ModelInput([first]), [rest], Sampling(top_logprobs=top_logprobs))
        return scores

    @abstractmethod
    def _serve(
        self, sequences: Sequence[EngineSequence], stream: TokenStream
    ) -> AsyncGenerator[list[TokenOutput], None]:
        """Run a request's sequences, and yield their tokens from `stream`. Leaving removes them."""
