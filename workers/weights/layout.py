"""The names and shapes of a model's weights, and whether an update fits them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from pipeline.protocol.errors import BadWeights


class Layout(BaseModel):
    weights: list[tuple[list[str], list[int]]]
    """Each weight's names, of which a tied one has several, and its shape."""
    dtype: str | None = None
    """The half-precision type of all of them, if they have one."""

    @classmethod
    def of(cls, module: Any) -> Self:
        state, names = module.state_dict(keep_vars=True), defaultdict(list)
        for name, tensor in state.items():
            names[id(tensor)].append(name)
        kinds = {str(tensor.dtype).removeprefix("torch.") for tensor in state.values() if not tensor.is_meta}
        half = kinds.pop() if kinds in ({"bfloat16"}, {"float16"}) else None
        return cls(weights=[(tied, list(state[tied[0]].shape)) for tied in names.values()], dtype=half)

    def check(self, update: Mapping[str, Any]) -> None:
        if strange := update.keys() - {name for names, _ in self.weights for name in names}:
            raise BadWeights(f"the model has no weight named {min(strange)!r}")
        for names, shape in self.weights:
            given = [update[name] for name in names if name in update]
            if not given:
                raise BadWeights(f"the update lacks {names[0]}")
            if list(given[0].shape) != shape:
                raise BadWeights(
                    f"{names[0]} has the shape {list(given[0].shape)}, and the model's is {shape}"
                )
            if not all(given[0].equal(other) for other in given[1:]):
                raise BadWeights(f"{' and '.join(names)} are tied in the model, but differ in the update")
