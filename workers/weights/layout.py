"""The names and shapes of a model's weights, and whether an update fits them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, Field

from pipeline.protocol.errors import BadWeights

if TYPE_CHECKING:  # a stub worker imports this without torch
    from torch import Tensor, nn

    from workers.model.lora import Adapter

Shapes = list[tuple[list[str], list[int]]]


class Layout(BaseModel):
    """The weights that a worker's model has. Workers share it, so that a publisher can check an update."""

    weights: Shapes
    """Each weight's names and shape. A tied weight has several names."""
    dtype: str | None = None
    """The dtype of the weights, if all have the same one and it is bfloat16 or float16."""
    model: str | None = None
    """The model's name, whose config says how a checkpoint's weights map to these."""
    prefixes: dict[str, str | None] = Field(default={}, exclude_if=lambda prefixes: not prefixes)
    """For a multimodal wrapper: what a prefix of a name is in the model, or None for a tower."""
    towers: Shapes = Field(default=[], exclude_if=lambda towers: not towers)
    """The weights of a wrapper's towers, which are not among `weights`."""

    @classmethod
    def of(cls, module: "nn.Module") -> Self:
        """Return the layout of a model."""
        from workers.model.checkpoint import wrappers  # imports torch

        state = module.state_dict(keep_vars=True)
        dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in state.values() if not tensor.is_meta}
        dtype = dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else None
        model = getattr(getattr(module, "config", None), "name_or_path", None)
        return cls(
            weights=wrappers.shapes(state),
            dtype=dtype,
            model=model,
            prefixes=wrappers.other_namings(module),
            towers=wrappers.tower_shapes(module),
        )

    def unknown(self, names: Iterable[str]) -> set[str]:
        """Return the names in an update that the model has no weight for."""
        towers = self._tower_names()
        own_names = {self.own_name(name) or towers.get(_stem(name), name) for name in names}
        return own_names - {name for names, _ in (*self.weights, *self.towers) for name in names}

    def own_name(self, name: str) -> str | None:
        """Return the model's name for a weight of an update, or None if it belongs to a tower."""
        matches = [prefix for prefix in self.prefixes if f"{name}.".startswith(f"{prefix}.")]
        if not matches:
            return name
        longest = max(matches, key=len)
        own = self.prefixes[longest]
        return None if own is None else own + name.removeprefix(longest)

    def fit(self, update: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Return an update without its towers, under the model's own names, or raise `BadWeights`."""
        if not self.weights:
            raise BadWeights("the model takes no updates: it is quantised, or transformers cannot build it")
        return _fit(update, {name: own for name in update if (own := self.own_name(name))}, self.weights)

    def fit_towers(self, update: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Return an update's towers in the same way. It has all of their weights, or none."""
        towers = self._tower_names()
        names = {name: towers.get(_stem(name), name) for name in update if not self.own_name(name)}
        return _fit(update, names, self.towers) if names else {}

    def fit_tower_adapter(self, adapter: "Adapter") -> "Adapter":
        """Return an adapter's layers that change the towers, by their own names, or raise `BadWeights`."""
        layers = {_stem(names[0]): (names[0], shape) for names, shape in self.towers}
        fitted = {}
        for name, lora in adapter.items():
            if not self.own_name(name) and lora.b.any():  # without images, training leaves it at zero
                own, shape = layers.get(_stem(f"{name}.weight"), ("", None))
                if shape != [len(lora.b), lora.a.shape[1]]:
                    raise BadWeights(f"the adapter changes {name}, but the towers have no such linear layer")
                fitted[own.removesuffix(".weight")] = lora
        return fitted

    def _tower_names(self) -> dict[str, str]:
        return {_stem(name): name for names, _ in self.towers for name in names}


def _stem(name: str) -> str:
    from workers.model.checkpoint.wrappers import stem  # imports torch

    return stem(name)


def _fit(update: Mapping[str, "Tensor"], own_names: dict[str, str], shapes: Shapes) -> dict[str, "Tensor"]:
    """Rename some of an update's tensors, which must be exactly these weights. A tied one needs one name."""
    renamed: dict[str, Tensor] = {}
    for name, own in own_names.items():
        if own in renamed:
            raise BadWeights(f"the update has {own} twice, once as {name}")
        renamed[own] = update[name]
    if unknown := renamed.keys() - {name for names, _ in shapes for name in names}:
        raise BadWeights(f"the model has no weight named {min(unknown)!r}")
    for names, shape in shapes:
        given = [renamed[name] for name in names if name in renamed]
        if not given:
            raise BadWeights(f"the update lacks {names[0]}")
        first, *tied = given
        if list(first.shape) != shape:
            raise BadWeights(f"{names[0]} has the shape {list(first.shape)}, and the model's is {shape}")
        if not all(first.equal(other) for other in tied):
            raise BadWeights(f"{' and '.join(names)} are tied in the model, but differ in the update")
    return renamed
