"""`Pipeline` for synchronous code."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pipeline.client.pipeline import Pipeline
from pipeline.client.trainer.results import Batch, Results, State
from pipeline.runtime.tasks import LoopThread

P = ParamSpec("P")
T = TypeVar("T")


def signature_of(
    method: Callable[Concatenate[Pipeline, P], Any],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Give a method the parameters and the docstring of one of `Pipeline`'s, for editors and for `help`."""
    return wraps(method, assigned=("__name__", "__doc__"))


def _blocking(
    method: Callable[Concatenate[Pipeline, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return a method of `BlockingPipeline` that calls one of `Pipeline`'s, and waits for it."""

    @signature_of(method)
    def call(self: "BlockingPipeline", *args: Any, **kwargs: Any) -> T:
        return self._thread.block_on(method(self._pipe, *args, **kwargs))

    return call


class BackgroundPipeline:
    """Keeps a `Pipeline` open on an event loop in a background thread. Run its coroutines on `thread`."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe = pipe
        self.thread = LoopThread()
        try:
            self.thread.block_on(pipe.__aenter__())
        except BaseException:
            self.thread.close()
            raise

    def close(self) -> None:
        """Close the pipeline and stop the thread. A second call does nothing."""
        if not self.thread.closed:
            self.thread.block_on(self.pipe.__aexit__())
            self.thread.close()


class BlockingResults:
    """The iterator of batches that `BlockingPipeline.results` returns."""

    def __init__(self, results: Results, thread: LoopThread) -> None:
        self._results = results
        self._thread = thread

    def state_dict(self) -> State:
        """Return what this trainer has consumed, as plain data. Save it with the checkpoint, then commit."""
        return self._results.state_dict()

    def commit(self) -> None:
        """Commit every batch so far, so that none of them is delivered again."""
        self._thread.block_on(self._results.commit())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch[None]:
        try:
            batch = self._thread.block_on(self._results.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None
        return replace(batch, commit=lambda: self._thread.block_on(batch.commit()))


class BlockingPipeline:
    """A client of a run, for synchronous code: `with BlockingPipeline(url, run="exp1") as pipe`.

    It has the arguments and methods of `Pipeline`, without `async` and `await`. It connects when it is
    created, and several threads may share it.
    """

    @signature_of(Pipeline.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pipe = Pipeline(*args, **kwargs)
        self._background = BackgroundPipeline(self._pipe)
        self._thread = self._background.thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the jobs that are still awaited, and release uncommitted results. Submitted jobs go on."""
        self._background.close()

    generate = _blocking(Pipeline.generate)
    rescore = _blocking(Pipeline.rescore)
    score = _blocking(Pipeline.score)
    evaluate = _blocking(Pipeline.evaluate)
    submit = _blocking(Pipeline.submit)

    @signature_of(Pipeline.results)
    def results(self, *args: Any, **kwargs: Any) -> BlockingResults:
        return BlockingResults(self._pipe.results(*args, **kwargs), self._thread)
