"""The state slots around a recurrent layer's own `forward`."""

import pytest
import torch
from torch.profiler import profile

from tests.support.models import build
from workers.model.checks import relative_errors
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import RecurrentLayer, StateCache, is_recurrent
from workers.model.step import Chunk


@pytest.mark.parametrize("kind", ["lfm2", "mamba2"])
@torch.inference_mode()
def test_a_recurrent_layer_in_bfloat16_convolves_in_float32_and_keeps_its_state(kind):
    module, hidden = next(filter(is_recurrent, build(kind).modules())), torch.randn(1, 9, 128).bfloat16()
    expected = module(hidden.float())
    layer = RecurrentLayer(module.bfloat16(), 1)
    with profile(record_shapes=True) as calls:
        states = StateCache({layer: layer(hidden[:, :1], None, {})[1]}, 1)
    assert [call.input_dtypes[0] for call in calls.events() if call.name == "aten::conv1d"] == ["float"]
    steps = [
        states.run(ForwardBatch([Chunk([], start, end - start)], 16), layer, hidden[:, start:end], {})
        for start, end in [(0, 5), (5, 6), (6, 7), (7, 9)]
    ]
    assert relative_errors(torch.cat(steps, 1), expected).max() < 0.03
