"""A sequence classifier that scores padded batches as a plain forward pass scores each sequence alone."""

import itertools
import logging
from typing import Any

import torch

from pipeline.protocol.errors import InvalidRequest
from workers.model.checkpoint import loading
from workers.model.devices import choose_devices, choose_dtype

log = logging.getLogger(__name__)


class Classifier:
    """A checkpoint with one label, on one device. Only one thread may use it."""

    def __init__(self, config: Any, device: str | None, dtype: str | None) -> None:
        self._device, *others = choose_devices(device)
        if others:
            raise InvalidRequest(f"a reward model runs on one device, not on {device}")
        self._model = loading.load_classifier(config, choose_dtype(dtype, self._device)).to(self._device)
        self._config = self._model.config.get_text_config()
        self._config.use_cache = False
        pad_id = getattr(self._config, "pad_token_id", None)
        self._pad_id = pad_id if pad_id in range(self._config.vocab_size) else None
        self.can_pad = self._ignores_padding()
        if not self.can_pad:
            log.warning("padding changes the scores of %s, so it scores one at a time", config.name_or_path)

    @torch.inference_mode()
    def score(self, sequences: list[list[int]]) -> list[float]:
        """Return the logit of each sequence, from one forward pass."""
        pad_id = self._pad_id
        if pad_id is None:
            # A decoder reads its score at the last token that is no padding. So none may end with this one.
            last_ids = {ids[-1] for ids in sequences}
            pad_id = next(id for id in itertools.count() if id not in last_ids)
            self._config.pad_token_id = self._model.config.pad_token_id = pad_id
        width = max(map(len, sequences))
        padded = torch.tensor([ids + [pad_id] * (width - len(ids)) for ids in sequences])
        mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
        output = self._model(input_ids=padded.to(self._device), attention_mask=mask.long().to(self._device))
        return output.logits[:, 0].float().tolist()

    def _ignores_padding(self) -> bool:
        """Return whether a padded sequence gets the score that it gets alone, but for rounding."""
        eos_id = getattr(self._config, "eos_token_id", None)
        end = [eos_id] if isinstance(eos_id, int) else []  # an encoder-decoder reads its score there
        short, long = ([*range(10, 10 + length), *end] for length in (5, 40))
        [alone], [padded, _] = self.score([short]), self.score([short, long])
        tolerance = max(1e-4, 8 * torch.finfo(self._model.dtype).eps)

        def change_padding(module: Any, inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
            changed = embeddings.clone()
            changed[0, len(short) :] = embeddings[1, len(short) :]
            return changed

        # In 16 bits, rounding can hide a leak. With the same shapes it is the same, so this check is exact.
        with self._model.get_input_embeddings().register_forward_hook(change_padding):
            changed, _ = self.score([short, long])
        return changed == padded and abs(alone - padded) <= tolerance * max(1.0, abs(alone))
