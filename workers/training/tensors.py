"""Turns groups into the tensors that a loss needs."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from pipeline import Batch, Group, InvalidRequest, Sample
from pipeline.protocol.arrays import Array, PackedArray, as_list, row_lengths
from pipeline.protocol.samples import COLUMNS, SCORE_COLUMNS
from pipeline.protocol.stages import Stage
from pipeline.stats.tally import advantages as advantages
from pipeline.stats.tally import floored_rewards
from workers.text.images import Images, files_of
from workers.text.protocol import ImageSpan

log = logging.getLogger(__name__)

_DTYPES: dict[str, type[np.generic]] = {"float": np.float32, "id": np.int64, "mask": np.bool_}
# These have a field of their own in `Tensors`, or like the policy's top logprobs are of no use to a loss.
_KNOWN_COLUMNS = {"kept_logmass", "ref_logprobs", "loss_mask", *SCORE_COLUMNS}


@dataclass(frozen=True)
class ScoreTensors:
    """A named reference's scores, as columns of `Tensors`. The top tokens have one more axis, of size k."""

    logprobs: Tensor
    top_token_ids: Tensor | None
    top_logprobs: Tensor | None

    def to(self, device: torch.device | str) -> "ScoreTensors":
        """Return a copy with every column on `device`."""
        return replace(self, **_moved(vars(self), device))

    def select(self, mask: Tensor) -> "ScoreTensors":
        """Return the scores of the positions in `mask`, one after the other."""
        columns = {name: column[mask] for name, column in vars(self).items() if column is not None}
        return replace(self, **columns)


class BatchImages(NamedTuple):
    """The images of each sequence, and the processor that gave their tokens."""

    spans: list[tuple[ImageSpan, ...]]
    processor: Images


@dataclass(frozen=True)
class Tensors:
    """A batch as tensors: `[sequences, longest]` with right padding, or `[1, tokens]` when packed.

    Every column lines up with `input_ids`: position t describes token t, which the logits at t - 1 predict.
    Outside `completion_mask` the float columns are 0. A column that some sample lacks is None.
    """

    input_ids: Tensor
    position_ids: Tensor | None
    """None if the batch has images, whose positions the model works out itself."""
    attention_mask: Tensor
    completion_mask: Tensor
    """True on the tokens that carry loss: those that the policy sampled."""
    advantages: Tensor | None
    """None if the jobs had no rewards, and no stage that gives rewards or a teacher's scores."""
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None
    kept_logmass: Tensor | None
    cu_seqlens: Tensor
    """`[sequences + 1]`: where each sequence begins when they are packed."""
    rewards: Tensor
    """`[sequences]`: each sequence's reward, or NaN if it has none. Branches have their episode's."""
    reward_parts: dict[str, Tensor] | None
    """The same for each named part. None if no sample has parts."""
    scores: dict[str, ScoreTensors] | None
    """The scores of each named reference that has scored every sequence. None if there is none."""
    other_columns: dict[str, Tensor | None]
    """The per-token columns of `Sample` that have no field above, by name."""
    renormalised: bool = False
    """True if some `old_logprobs` are those after top-k and top-p, as vLLM's are, with `kept_logmass` 0."""
    model_inputs: dict[str, Tensor] = field(default_factory=dict)
    """For the batch's images, the model's keywords besides `input_ids` and `attention_mask`."""
    images: BatchImages | None = None
    """What `completion_logprobs` reads in their place. None if there is no image."""

    def to(self, device: torch.device | str) -> "Tensors":
        """Return a copy with every column on `device`."""
        return replace(self, **_moved(vars(self), device))

    def sequences(self, column: Tensor) -> Sequence[Tensor]:
        """Split a column into its sequences, without padding."""
        return column[self.attention_mask.bool()].split(self.cu_seqlens.diff().tolist())

    def column(self, values: Tensor) -> Tensor:
        """Build a column from a value for each token in `completion_mask`."""
        return values.new_zeros(self.completion_mask.shape).masked_scatter(self.completion_mask, values)


class Row(NamedTuple):
    """One sequence to train on: a sample, or a branch of it."""

    group: Group
    sample: Sample
    sequence: Sample
    advantage: float


def _moved(value: Any, device: torch.device | str) -> Any:
    """Return a column, or a dict of them, on `device`."""
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    return value.to(device) if isinstance(value, Tensor | ScoreTensors) else value


def to_tensors(
    batch: Batch[Any] | Sequence[Group],
    *,
    packed: bool = False,
    pad_id: int = 0,
    scale: bool = True,
    renormalised: bool = False,
    processor: Any = None,
) -> Tensors:
    """Turn a batch of groups into tensors, with a row for each sequence.

    A sample is one sequence. An episode has one more for each branch, all with the episode's advantage, and
    none if it failed without tokens.

    Args:
        packed: concatenate the sequences into one row, instead of padding them. That is wrong for a model
            with recurrent or convolution layers, unless the trainer's kernels are given `cu_seqlens`.
        pad_id: the id that pads `input_ids`.
        scale: divide the advantages by the standard deviation of their group's rewards.
        renormalised: accept vLLM's logprobs from after top-k and top-p. `policy_loss` corrects for them, but
            a plain ratio to them is wrong.
        processor: the model's transformers processor, which a batch with images needs for `model_inputs`.
    """
    groups = batch.groups if isinstance(batch, Batch) else batch
    rows = [row for group in groups for row in group_rows(group, floored_rewards(group.samples), scale)]
    images = None if processor is None else Images(lambda: processor, "`processor`")
    tensors = rows_to_tensors(rows, packed=packed, pad_id=pad_id, processor=images)
    if tensors.images:
        if packed:
            raise InvalidRequest("packed=True takes no images; `completion_logprobs` packs a padded batch")
        tensors = _with_model_inputs(tensors, tensors.images, rows, pad_id)
    if tensors.renormalised and not renormalised:
        raise InvalidRequest(
            "these logprobs are renormalised; give `renormalised=True` if your loss corrects for that, "
            "as `policy_loss` does"
        )
    return tensors if _has_advantages(groups) else replace(tensors, advantages=None)


def group_rows(group: Group, rewards: Sequence[float | None], scale: bool) -> list[Row]:
    """Return a group's rows. An episode counts once in the mean reward, however many branches it has."""
    pairs = zip(group.samples, advantages(rewards, scale), strict=True)
    return [Row(group, sample, one, advantage) for sample, advantage in pairs for one in sample.sequences]


def rows_to_tensors(
    rows: Sequence[Row], *, packed: bool, pad_id: int = 0, processor: Images | None = None
) -> Tensors:
    """Do the work of `to_tensors`, for any choice of rows, but for `model_inputs`."""
    sequences = [row.sequence for row in rows]
    prompts = [row.group.peek("prompt_ids") for row in rows]
    pairs = zip(prompts, sequences, strict=True)
    if not sequences or not all(prompt or sequence.starts_with_context for prompt, sequence in pairs):
        raise InvalidRequest("to_tensors needs at least one sample, and the ids of every prompt")
    kinds = {sequence.logprobs_kind for sequence in sequences}
    if "untempered" in kinds:
        raise InvalidRequest("these logprobs are untempered; set `logprobs_kind` to None to use them anyway")
    masks = [_per_token(sequence, "loss_mask") for sequence in sequences]
    layout = _Layout(
        [len(prompt) for prompt in prompts], [one.num_tokens for one in sequences], masks, packed
    )

    def column(name: str) -> Tensor | None:
        values = [_per_token(sequence, name) for sequence in sequences]
        return layout.masked_column(_DTYPES[COLUMNS[name].kind], values)

    token_ids = [_per_token(sequence, "token_ids") for sequence in sequences]
    row_samples = [row.sample for row in rows]
    positions = np.arange(max(layout.lengths))
    return Tensors(
        input_ids=layout.column(np.int64, prompts=map(_view, prompts), completions=token_ids, padding=pad_id),
        position_ids=layout.column(np.int64, sequences=[positions[:length] for length in layout.lengths]),
        attention_mask=layout.column(np.int64, sequences=[1] * len(sequences)),
        completion_mask=layout.column(np.bool_, completions=[1 if mask is None else mask for mask in masks]),
        advantages=layout.masked_column(np.float32, [row.advantage for row in rows]),
        old_logprobs=column("logprobs"),
        ref_logprobs=column("ref_logprobs"),
        kept_logmass=layout.masked_column(np.float32, [_kept_logmass(row) for row in rows]),
        cu_seqlens=torch.tensor([0, *accumulate(layout.lengths)], dtype=torch.int32),
        rewards=_reward_column(sample.reward for sample in row_samples),
        reward_parts=_reward_parts(row_samples),
        scores=_score_columns(sequences, layout),
        other_columns={name: column(name) for name in COLUMNS if name not in _KNOWN_COLUMNS},
        renormalised="renormalised" in kinds,
        images=_batch_images(rows, processor),
    )


def _batch_images(rows: Sequence[Row], processor: Images | None) -> BatchImages | None:
    """Find the rows' images, and refuse ids that are not the processor's for them."""
    if not any(row.group.image_hashes or row.sequence.image_hashes for row in rows):
        return None
    if processor is None:
        raise InvalidRequest("this batch has images; give `to_tensors` the model's `processor`")

    def spans(group: Group, part: Group | Sample, ids: Array, offset: int) -> tuple[ImageSpan, ...]:
        if not part.image_hashes:
            return ()
        files = files_of(part.image_hashes, group.image_files)
        found = processor.spans(
            as_list(ids), files, group.processor_kwargs, part.image_positions, part.image_hashes
        )
        return tuple(replace(one, start=one.start + offset, end=one.end + offset) for one in found)

    groups = {id(row.group): row.group for row in rows}
    in_prompt = {key: spans(group, group, group.peek("prompt_ids"), 0) for key, group in groups.items()}
    return BatchImages(
        [
            in_prompt[id(group)] + spans(group, sequence, sequence.peek("token_ids"), group.num_prompt_tokens)
            for group, _, sequence, _ in rows
        ],
        processor,
    )


def _with_model_inputs(tensors: Tensors, images: BatchImages, rows: Sequence[Row], pad_id: int) -> Tensors:
    """Make a padded batch fit the model's own pass, which fills every placeholder token from an image.

    A placeholder outside the images therefore becomes padding, and its sequence has no loss from there on.
    """
    is_stray = torch.isin(tensors.input_ids, torch.tensor(list(images.processor.placeholder_ids)))
    for number, spans in enumerate(images.spans):
        for span in spans:
            is_stray[number, span.start : span.end] = False
    if is_stray.any():
        log.warning(
            "to_tensors: %d sequences have an image's placeholder as text, and no loss from there on",
            is_stray.any(1).sum(),
        )
        masks = tensors.sequences(tensors.completion_mask & (is_stray.cumsum(1) == 0))
        rows = [_with_mask(row, mask) for row, mask in zip(rows, masks, strict=True)]
        tensors = rows_to_tensors(rows, packed=False, pad_id=pad_id, processor=images.processor)

    inputs = [
        images.processor.model_inputs(
            ids.tolist(),
            [span.file for span in spans],
            row.group.processor_kwargs,
            [(span.start, span.end) for span in spans],
        )
        for row, ids, spans in zip(rows, tensors.input_ids, images.spans, strict=True)
    ]
    model_inputs = {}
    for name in next(filter(None, inputs)):
        for_text = torch.zeros_like(tensors.input_ids[:1]) if name.endswith("token_type_ids") else None
        parts = (one.get(name, for_text) for one in inputs)
        model_inputs[name] = _joined([part for part in parts if part is not None])
    input_ids = tensors.input_ids.masked_fill(is_stray, pad_id)
    return replace(tensors, input_ids=input_ids, position_ids=None, model_inputs=model_inputs)


def _with_mask(row: Row, mask: Tensor) -> Row:
    loss_mask = mask[row.group.num_prompt_tokens :].int().tolist()
    return row._replace(sequence=row.sequence.model_copy(update={"loss_mask": loss_mask}))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors, and pad their other axes with zeros, as a processor does for a batch."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    axes = range(len(shape) - 1, 0, -1)
    return torch.cat(
        [pad(part, [side for axis in axes for side in (0, shape[axis] - part.shape[axis])]) for part in parts]
    )


def _kept_logmass(row: Row) -> Any:
    """Return a row's `kept_logmass`, which an episode's turn may have asked for, or 0 for the whole mass."""
    values = _per_token(row.sequence, "kept_logmass")
    return 0 if values is None and not row.group.sampling.has_kept_logmass else values


def _has_advantages(groups: Sequence[Group]) -> bool:
    """False if nothing has graded or scored these groups, or tried to. Warns if grading gave no reward."""
    samples = [sample for group in groups for sample in group.samples]
    if any(sample.reward is not None or sample.scores for sample in samples):
        return True
    errors = [f"the reward failed with: {sample.reward_error}" for sample in samples if sample.reward_error]
    kinds = {Stage.parse(stage).kind for group in groups for stage in group.stages}
    if not errors and kinds.isdisjoint({"reward", "episode"}):
        return False
    reason = errors[0] if errors else "the reward or the agent returned none"
    log.warning("to_tensors: no sample has a reward, so every advantage is 0; %s", reason)
    return True


def _reward_column(rewards: Iterable[float | None]) -> Tensor:
    return torch.tensor([math.nan if reward is None else reward for reward in rewards], dtype=torch.float32)


def _reward_parts(samples: list[Sample]) -> dict[str, Tensor] | None:
    rows = [sample.rewards or {} for sample in samples]
    names = sorted({name for parts in rows for name in parts})
    return {name: _reward_column(parts.get(name) for parts in rows) for name in names} or None


def _score_columns(sequences: list[Sample], layout: "_Layout") -> dict[str, ScoreTensors] | None:
    tensors = {}
    for name in sequences[0].scores or {}:
        if all(name in (sequence.scores or {}) for sequence in sequences):
            scores = [(sequence.scores or {})[name] for sequence in sequences]
            tops = [one.peek("top_token_ids") for one in scores]
            if None not in tops and len({width for top in tops if top for width in row_lengths(top)}) > 1:
                raise InvalidRequest(f"the scores of {name!r} differ in their jobs' score_top_logprobs")
            columns: dict[str, Any] = {
                column: layout.masked_column(
                    _DTYPES[COLUMNS[column].kind], [_view(one.peek(column)) for one in scores]
                )
                for column in SCORE_COLUMNS
            }
            tensors[name] = ScoreTensors(**columns)
    return tensors or None


class _Layout:
    """Where each sequence lies in a column, padded or packed."""

    def __init__(
        self, prompt_lengths: list[int], completion_lengths: list[int], masks: list[Any], packed: bool
    ) -> None:
        self._masks = masks
        self.lengths = [sum(pair) for pair in zip(prompt_lengths, completion_lengths, strict=True)]
        self._shape = (1, sum(self.lengths)) if packed else (len(self.lengths), max(self.lengths))
        self._prompts: list[slice] = []  # these three index the flattened column
        self._completions: list[slice] = []
        self._sequences: list[slice] = []
        start = 0
        for prompt_length, length in zip(prompt_lengths, self.lengths, strict=True):
            self._prompts.append(slice(start, start + prompt_length))
            self._completions.append(slice(start + prompt_length, start + length))
            self._sequences.append(slice(start, start + length))
            start += length if packed else self._shape[1]

    def column(
        self,
        dtype: type[np.generic],
        *,
        prompts: Iterable[ArrayLike] = (),
        completions: Iterable[ArrayLike] = (),
        sequences: Iterable[ArrayLike] = (),
        padding: int = 0,
        item_shape: tuple[int, ...] = (),
    ) -> Tensor:
        """Build a column from the parts given. Each has, for every sequence, a row or a number to repeat."""
        size = (math.prod(self._shape), *item_shape)
        flat = np.full(size, padding, dtype) if padding else np.zeros(size, dtype)  # zeros need no writing
        parts = (self._prompts, prompts), (self._completions, completions), (self._sequences, sequences)
        for places, rows in parts:
            for place, row in zip(places, rows, strict=False):
                flat[place] = row
        return torch.as_tensor(flat.reshape(*self._shape, *item_shape))

    def masked_column(self, dtype: type[np.generic], completions: Sequence[Any]) -> Tensor | None:
        """Build a column that is 0 on the tokens without loss. None if some sequence lacks its values."""
        if any(values is None for values in completions):
            return None
        arrays = [np.asarray(values) for values in completions]
        item_shape = next((array.shape[1:] for array in arrays if array.size), ())
        shaped = (array.reshape(-1, *item_shape) for array in arrays)
        masked = (
            row if mask is None else np.where(mask, row.T, 0).T
            for row, mask in zip(shaped, self._masks, strict=True)
        )
        return self.column(dtype, completions=masked, item_shape=item_shape)


def _per_token(sample: Sample, name: str) -> Any:
    """Return a field that has a number for each token, or None if the sample lacks it."""
    values = sample.peek(name)
    if values is not None and len(values) != sample.num_tokens:
        raise InvalidRequest(f"{len(values)} {name} for {sample.num_tokens} token ids")
    return _view(values)


def _view(array: Array | None) -> Any:
    """Return a packed array as a NumPy view of its bytes, and anything else as it is."""
    if isinstance(array, PackedArray):
        return np.frombuffer(array.data, np.dtype(array.dtype).newbyteorder("<")).reshape(array.shape)
    return array
