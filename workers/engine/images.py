"""Encodes the native engine's images, each once, and tells each step what they change.

Encodings lie in host memory, and a step copies its rows to the device. Those of the requests that the engine
holds are kept, and others while there is room. What scheduling needs of an image is small and is kept far
longer, so an image whose keys and values are cached is not encoded again.
"""

import asyncio
import io
import random
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from PIL import Image

from pipeline.protocol.errors import CacheTooSmall, ImagesRefused, InvalidRequest, PipelineError, WorkerError
from pipeline.runtime.lru import LruCache
from workers.engine.model_thread import ModelThread, is_out_of_memory
from workers.engine.sequences import EngineSequence
from workers.model.checkpoint.architecture import one_line
from workers.model.checks import check_image_pass
from workers.model.encoder import encode_image
from workers.model.images import ChunkImages, EncodedImage
from workers.model.model import Model
from workers.model.step import Chunk
from workers.text.images import Images, ProcessorKwargs
from workers.text.protocol import ImageSpan

_MAX_BYTES = 1 << 30  # of the encodings that no request holds
_MAX_LAYOUTS = 1 << 16
_CHECKED_SIZE = 224, 56  # in pixels. It is thin, so that a processor that enlarges it cuts few tiles.


class ImageEncoder:
    """Runs a model's towers, on its thread. They are loaded and checked at the first image."""

    def __init__(self, model: Model, processor: Images) -> None:
        self._model = model
        self._processor = processor
        self._passed = False
        self._refusals: dict[str, str] = {}  # by `processor_kwargs`, since one job's may be the cause

    @torch.inference_mode()
    def __call__(self, span: ImageSpan, token_ids: list[int]) -> EncodedImage:
        """Encode the image whose span has these tokens, or raise a `PipelineError` that says why not."""
        with _failing_as(InvalidRequest, f"{self._model.name} cannot encode an image"):
            wrapper = self._model.towers.load()
            if not self._passed:
                self._check(span.processor_kwargs)
            inputs = self._processor.model_inputs(token_ids, [span.file], span.processor_kwargs)
            return encode_image(wrapper, token_ids, inputs).to("cpu", self._model.dtype)

    def _check(self, kwargs: ProcessorKwargs) -> None:
        """Run the load-time check on a small picture, which is sized as the job's are."""
        if refusal := self._refusals.get(repr(kwargs)):
            raise ImagesRefused(refusal)
        model, file = self._model, _noise_picture()
        what = f"the native engine serves {model.name} ({model.config.model_type}) without images"
        try:
            with _failing_as(ImagesRefused, what):
                check_image_pass(
                    model,
                    self._processor.ids_of(file, kwargs),
                    self._processor.placeholder_ids,
                    lambda token_ids: self._processor.model_inputs(token_ids, [file], kwargs),
                )
        except ImagesRefused as error:
            self._refusals[repr(kwargs)] = str(error)
            raise
        self._passed = True


@contextmanager
def _failing_as(error_type: type[PipelineError], what: str) -> Iterator[None]:
    """Give the errors of a model's own code a type. Those of a broken device end the worker."""
    try:
        yield
    except (PipelineError, torch.AcceleratorError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise CacheTooSmall(
                "the worker ran out of memory on an image; lower --cache-gib, "
                "or make images smaller with processor_kwargs"
            ) from None
        raise error_type(f"{what}: {one_line(error)}") from error


def _noise_picture() -> bytes:
    width, height = _CHECKED_SIZE
    file = io.BytesIO()
    Image.frombytes("RGB", _CHECKED_SIZE, random.Random(0).randbytes(3 * width * height)).save(file, "PNG")
    return file.getvalue()


class _Layout(NamedTuple):
    """The fields of an `EncodedImage` that do not depend on any weights."""

    shift: int
    two_way: list[range]


class ImageCache:
    """The encodings of an engine's images, by `ImageSpan.key`. `run` makes them, one between two steps."""

    def __init__(self, encoder: ImageEncoder, thread: ModelThread, step_lock: asyncio.Lock) -> None:
        self.is_encoding = False  # or waits for the model's thread to do so
        self.users: Counter[bytes] = Counter()  # the requests that hold each image
        self._encoder = encoder
        self._thread = thread
        self._step_lock = step_lock
        self._encoded: OrderedDict[bytes, EncodedImage] = OrderedDict()  # least recently used first
        self._layouts = LruCache[bytes, _Layout](_MAX_LAYOUTS)
        self._wanted = asyncio.Queue[tuple[ImageSpan, list[int], asyncio.Future[_Layout | PipelineError]]]()

    @contextmanager
    def holding(self, sequences: Sequence[EngineSequence]) -> Iterator[None]:
        """Keep the encodings of a request's images, for the length of the `with` block."""
        keys = {span.key for sequence in sequences for span in sequence.model_input.images}
        self.users.update(keys)
        try:
            yield
        finally:
            for key in keys:
                self.users[key] -= 1
                if not self.users[key]:
                    del self.users[key]
                if key in self._encoded:
                    self._encoded.move_to_end(key)

    async def lay_out(self, sequence: EngineSequence) -> None:
        """Set a new sequence's `shifts` and `two_way`. It waits for images that were never encoded."""
        shifts, two_way = [0], []
        for span in sequence.model_input.images:
            layout = self._layouts.get(span.key) or await self._wait_for(span, sequence.ids_of(span))
            self._layouts.put(span.key, layout)
            shifts.append(shifts[-1] + layout.shift)
            two_way += [range(span.start + run.start, span.start + run.stop) for run in layout.two_way]
        sequence.shifts, sequence.two_way = tuple(shifts), tuple(two_way)

    async def run(self) -> None:
        """Encode the images that requests wait for, for ever."""
        while True:
            span, token_ids, result = await self._wanted.get()
            outcome: _Layout | PipelineError | None = self._layouts.get(span.key)
            if not outcome and not result.cancelled():
                self.is_encoding = True
                async with self._step_lock:
                    self._evict()
                    outcome = await self._encode(span, token_ids) or self._layouts.get(span.key)
            if outcome and not result.cancelled():
                result.set_result(outcome)

    async def restore(
        self, rows: Sequence[tuple[EngineSequence, Chunk]]
    ) -> dict[EngineSequence, PipelineError]:
        """Under the step lock, encode what a step needs and was dropped. Returns those for which it fails."""
        missing = {
            span.key: (sequence, span)
            for sequence, chunk in rows
            if sequence.model_input.images and chunk.start < sequence.model_input.images[-1].end
            for span in sequence.model_input.images[_overlapping(sequence, chunk)]
            if span.key not in self._encoded
        }
        if missing:
            self._evict()
        for key, (sequence, span) in missing.items():
            if error := await self._encode(span, sequence.ids_of(span)):
                return {
                    one: error for one, _ in rows if any(image.key == key for image in one.model_input.images)
                }
        return {}

    def for_chunk(self, sequence: EngineSequence, chunk: Chunk) -> ChunkImages:
        """Return what images change in a chunk, whose encodings must be at hand."""
        spans = sequence.model_input.images
        if not spans or chunk.start >= spans[-1].end:
            return ChunkImages(sequence.shifts[-1])
        part = _overlapping(sequence, chunk)
        overlapping = [(span.start, self._encoded[span.key]) for span in spans[part]]
        return ChunkImages(sequence.shifts[part.start], overlapping)

    def clear(self) -> None:
        """Drop all encodings, since the towers have changed."""
        self._encoded.clear()
        self._layouts.clear()

    async def _wait_for(self, span: ImageSpan, token_ids: list[int]) -> _Layout:
        result: asyncio.Future[_Layout | PipelineError] = asyncio.get_running_loop().create_future()
        self._wanted.put_nowait((span, token_ids, result))
        if isinstance(outcome := await result, PipelineError):
            raise outcome
        return outcome

    async def _encode(self, span: ImageSpan, token_ids: list[int]) -> PipelineError | None:
        """Add an image to the cache, or return why it cannot be encoded."""
        self.is_encoding = True
        try:
            image = await self._thread.call_long(self._encoder, span, token_ids)
        except WorkerError:
            raise
        except PipelineError as error:
            return error
        finally:
            self.is_encoding = False
        self._encoded[span.key] = image
        self._layouts.put(span.key, _Layout(image.shift, image.two_way))
        return None

    def _evict(self) -> None:
        unused = [key for key in self._encoded if key not in self.users]
        size = 0
        for key in reversed(unused):
            size += self._encoded[key].nbytes
            if size > _MAX_BYTES:
                del self._encoded[key]


def _overlapping(sequence: EngineSequence, chunk: Chunk) -> slice:
    """Return which of a sequence's images lie at least partly in a chunk."""
    spans = sequence.model_input.images
    return slice(
        bisect_right(spans, chunk.start, key=lambda span: span.end),
        bisect_left(spans, chunk.end, key=lambda span: span.start),
    )
