"""A blocking executor that takes SGLang's parameters and returns SGLang's replies."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, Self

from pipeline.client.blocking import BackgroundPipeline, signature_of
from pipeline.client.pipeline import Pipeline
from pipeline.compat import sglang
from pipeline.compat.parameters import sampling_from
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import Prompt


class Array(Protocol):
    """A tensor or a NumPy array."""

    def tolist(self) -> Any: ...


TokenIds = Sequence[int] | Sequence[Sequence[int] | Array] | Array


class Request:
    """One prompt that was submitted to an `Executor`."""

    def __init__(self, key: Any, future: Future[Any], on_read: Callable[["Request"], None]) -> None:
        self._key = key
        self._future = future
        self._on_read = on_read

    def key(self) -> Any:
        """Return the key under which the prompt was submitted."""
        return self._key

    def result(self) -> Any:
        """Wait for the SGLang reply, or a list of them if `n` is over 1. Raises the job's `PipelineError`."""
        self._on_read(self)
        return self._future.result()

    def exception(self) -> BaseException | None:
        """Wait for the request to end, and return its error, or None if it succeeded."""
        return self._future.exception()


class _Requests:
    """The requests that `as_completed` has yet to yield. Any thread may use it.

    A request whose result was read is held weakly once it has ended, so it is freed when its caller drops it.
    """

    def __init__(self) -> None:
        self._running: dict[Future[Any], Request] = {}
        self._ended: OrderedDict[weakref.ref[Request], None] = OrderedDict()
        self._unread: set[Request] = set()
        self._changed = threading.Condition()

    def add(self, key: Any, future: Future[Any]) -> Request:
        request = Request(key, future, self._unread.discard)
        self._unread.add(request)
        self._running[future] = request
        future.add_done_callback(self._on_end)
        return request

    def pop_ended(self) -> Request | None:
        """Wait for a request to end, and return it. Returns None if there are no more."""
        with self._changed:
            while True:
                try:
                    reference, _ = self._ended.popitem(last=False)
                except KeyError:
                    if not self._running:
                        return None
                    self._changed.wait()
                    continue
                if request := reference():
                    self._unread.discard(request)
                    return request

    def wait_for_all(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)

    def _on_end(self, future: Future[Any]) -> None:
        with self._changed:
            request = self._running.pop(future)
            self._ended[weakref.ref(request, lambda freed: self._ended.pop(freed, None))] = None
            self._changed.notify_all()


class Executor:
    """Generates in the background: `submit` prompts, then read them from `as_completed`.

    It takes the arguments of `Pipeline`. Call `join` at the end, or use it in a `with` block.
    """

    @signature_of(Pipeline.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._background = BackgroundPipeline(Pipeline(*args, **kwargs))
        self._requests = _Requests()
        self._default_keys = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Wait for the pending requests, or cancel them if the block raised."""
        if error_type:
            self._background.close()
        else:
            self.join()

    def submit(
        self,
        input_ids: TokenIds | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        keys: object = None,
        *,
        prompt_token_ids: TokenIds | None = None,
        prompts: Prompt | Sequence[Prompt] | None = None,
    ) -> list[Request]:
        """Start one prompt or a list of them, and return a `Request` for each without waiting.

        Args:
            input_ids: The prompts as token ids.
            sampling_params: One dict for all prompts, or a list with one for each.
            keys: A value for each prompt, which `Request.key` returns. The default is a running count.
            prompt_token_ids: Another name for `input_ids`.
            prompts: The prompts as text or chat messages, in place of `input_ids`.
        """
        given = [one for one in (input_ids, prompt_token_ids, prompts) if one is not None]
        if len(given) != 1:
            raise InvalidRequest("give one of input_ids, prompt_token_ids and prompts")
        batch, is_batch = sglang.as_batch(given[0])
        parameters = sglang.for_each(sampling_params or {}, len(batch), "sampling_params")
        request_keys = self._keys_for(keys, len(batch), is_batch)
        requests = []
        for prompt, fields, key in zip(batch, parameters, request_keys, strict=True):
            future = self._background.thread.start(self._generate(prompt, dict(fields)))
            requests.append(self._requests.add(key, future))
        return requests

    def as_completed(self) -> Iterator[Request]:
        """Yield each request once, as it ends. That includes those submitted during the iteration.

        It leaves out a request whose result the caller has read, and to which it keeps no reference.
        """
        while request := self._requests.pop_ended():
            yield request

    def join(self) -> None:
        """Wait for the pending requests, and shut down."""
        try:
            self._requests.wait_for_all()
        finally:
            self._background.close()

    def _keys_for(self, keys: Any, count: int, is_batch: bool) -> list[Any]:
        """Return one key for each prompt. For a single prompt, a tuple is one key and not several."""
        if keys is None:
            keys = [next(self._default_keys) for _ in range(count)]
        elif is_batch and not isinstance(keys, str) and hasattr(keys, "__iter__"):
            keys = list(keys)
        elif not isinstance(keys, list):
            keys = [keys]
        return sglang.for_each(keys, count, "keys")

    async def _generate(self, prompt: Prompt, fields: dict[str, Any]) -> Any:
        sampling = sampling_from(fields, max_tokens=sglang.DEFAULT_MAX_TOKENS)
        replies = sglang.replies(await self._background.pipe.generate(prompt, sampling))
        return replies if sampling.n > 1 else replies[0]
