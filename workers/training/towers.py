"""The trainer's towers, which encode each image once, outside the language model's passes.

Every rank holds them whole, so encoding takes no collective, and the ranks need not have the same images.
"""

from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline import InvalidRequest
from workers.model.checkpoint import loading
from workers.model.checkpoint.architecture import one_line
from workers.model.encoder import encode_image
from workers.model.images import EncodedImage
from workers.text.images import Images
from workers.text.processor import load_processor
from workers.text.protocol import ImageSpan
from workers.training.ranks import Ranks

CACHE_BYTES = 2 << 30  # of encoded images, in host memory


def encode_span(wrapper: Any, processor: Images, span: ImageSpan) -> EncodedImage:
    """Run a wrapper's towers on an image. All but the embeddings end up on the host."""
    ids = processor.ids_of(span.file, span.processor_kwargs)
    inputs = processor.model_inputs(ids, [span.file], span.processor_kwargs)
    try:
        image = encode_image(wrapper, ids, inputs)
    except ValueError as error:
        raise InvalidRequest(f"cannot train {wrapper.name_or_path} on images: {one_line(error)}") from error
    positions = None if image.positions is None else image.positions.cpu()
    return replace(image, is_image=image.is_image.cpu(), positions=positions)


class TrainerTowers:
    """A model's processor and towers, each loaded on first use, and the images that they have encoded.

    Frozen towers' outputs last from step to step. If the towers train, an output collects the gradients of
    all passes that use it, and then the towers run once more to take their sum.
    """

    def __init__(self, config: Any, ranks: Ranks, *, trains: bool = False, autocast: bool = False) -> None:
        self.config = config
        self.processor = Images(lambda: load_processor(config), config.name_or_path)
        self._ranks = ranks
        self._trains = trains
        self._autocast = autocast
        self._dtype = torch.bfloat16 if autocast and not trains else torch.float32
        self._encoded: OrderedDict[bytes, tuple[ImageSpan, EncodedImage]] = OrderedDict()
        self._bytes = 0

    @cached_property
    def wrapper(self) -> Any:
        """The model with only its towers."""
        return loading.load_towers(self.config, self._dtype, self._ranks.device).requires_grad_(self._trains)

    def encode(self, span: ImageSpan) -> EncodedImage:
        """Return an image as the language model takes it, on the host."""
        if span.key not in self._encoded:
            with torch.no_grad():
                image = self._run(span).to("cpu", self._dtype)
            for output in _outputs(image):
                output.requires_grad_(self._trains)
            self._encoded[span.key] = span, image
            self._bytes += image.nbytes
        self._encoded.move_to_end(span.key)
        return self._encoded[span.key][1]

    def trim(self) -> None:
        """Make room for more images. Call it between passes."""
        while self._bytes > CACHE_BYTES:
            self._drop_oldest()

    def finish_gradient(self) -> None:
        """Give towers that train their gradient, summed over the ranks. Every rank must call it."""
        if not self._trains:
            return
        while self._encoded:
            self._drop_oldest()
        for parameter in self.wrapper.parameters():
            if parameter.grad is None or not self._ranks.first_in_tp:
                parameter.grad = torch.zeros_like(parameter)
            if self._ranks.count > 1:
                dist.all_reduce(parameter.grad)

    def _drop_oldest(self) -> None:
        """Forget an image, and pass any gradient that it has collected on to the towers."""
        _, (span, image) = self._encoded.popitem(last=False)
        self._bytes -= image.nbytes
        if image.embeddings.grad is not None:
            outputs = _outputs(self._run(span))
            pairs = zip(_outputs(image), outputs, strict=True)
            torch.autograd.backward(outputs, [old.grad.to(new) for old, new in pairs if old.grad is not None])

    def _run(self, span: ImageSpan) -> EncodedImage:
        wrapper = self.wrapper
        with torch.autocast(wrapper.device.type, torch.bfloat16, enabled=self._autocast, cache_enabled=False):
            return encode_span(wrapper, self.processor, span)


def _outputs(image: EncodedImage) -> list[Tensor]:
    return [image.embeddings, *image.deepstack]
