"""The state slots around a mixer's own `forward`."""

import pytest
import torch
from torch.profiler import profile

from tests.support.models import build
from workers.model.cache import Mixer, StateCache, is_mixer
from workers.model.checks import relative_errors
from workers.model.forward_batch import ForwardBatch
from workers.model.step import Chunk


@pytest.mark.parametrize("kind", ["lfm2", "mamba2"])
@torch.inference_mode()
def test_a_mixer_in_bfloat16_convolves_in_float32_and_keeps_its_state(kind):
    module, hidden = next(filter(is_mixer, build(kind).modules())), torch.randn(1, 9, 128).bfloat16()
    expected = module(hidden.float())
    mixer = Mixer(module.bfloat16(), 1)
    with profile(record_shapes=True) as calls:
        states = StateCache({mixer: mixer(hidden[:, :1], None, {})[1]}, 1)
    assert [call.input_dtypes[0] for call in calls.events() if call.name == "aten::conv1d"] == ["float"]
    steps = [
        states.mix(ForwardBatch([Chunk([], start, end - start)], 16), mixer, hidden[:, start:end], {})
        for start, end in [(0, 5), (5, 6), (6, 7), (7, 9)]
    ]
    assert relative_errors(torch.cat(steps, 1), expected).max() < 0.03
