import math
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import BadMessage, Group, InvalidRequest, PipelineError, Sample, Sampling
from pipeline.client.jobs import make_job, route_for
from pipeline.protocol import limits
from pipeline.protocol.codec import decode, decode_outcome, encode, encode_fields
from pipeline.protocol.errors import TooLarge, UnknownFormat
from pipeline.protocol.messages import GenerateJob

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
TOKENS = st.lists(st.tuples(st.integers(0, 2**31 - 1), st.floats(-1e30, 0)), max_size=6)


@given(st.dictionaries(st.text(), PLAIN, max_size=3), TOKENS)
def test_a_group_travels_unchanged(meta, tokens):
    sample = Sample(token_ids=[id for id, _ in tokens], logprobs=[logprob for _, logprob in tokens])
    group = Group(id="a", prompt_ids=[1], meta=meta, samples=[sample])
    assert decode(encode(group), Group) == group


def test_only_a_job_with_a_field_of_the_generate_stage_is_decoded_as_its_own():
    assert type(decode(encode(make_job([1])), Group)) is Group
    turn = decode(msgpack.packb({"v": 1, "id": "a", "turn": {"session": "s"}}), Group)
    assert (type(turn), turn.turn.session) == (GenerateJob, "s")


def test_arrays_travel_as_bytes():
    wire = msgpack.unpackb(encode(Group(id="a", prompt_ids=[1, 2])))
    assert wire["prompt_ids"] == {"dtype": "int32", "shape": [2], "data": b"\1\0\0\0\2\0\0\0"}


def test_a_negative_id_on_the_wire_is_refused():
    ids = {"dtype": "int32", "shape": [1], "data": b"\0\0\0\x80"}
    with pytest.raises(InvalidRequest, match="prompt_ids"):
        decode(msgpack.packb({"v": 1, "id": "a", "prompt_ids": ids}), Group)


def test_an_unknown_format_is_named():
    with pytest.raises(UnknownFormat, match="format 99"):
        decode(msgpack.packb({"v": 99}), Group)
    with pytest.raises(BadMessage):
        decode(b"\xc1", Group)


VALID = encode(make_job([1, 2], completion_ids=[[3]], logprobs=[[-0.5]], meta={"a": [1]}))
FIELDS = st.sampled_from(
    [*GenerateJob.model_fields, *Sample.model_fields, *Sampling.model_fields, "dtype", "shape"]
)
SHAPED = st.recursive(
    st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=3) | st.binary(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(FIELDS | st.integers(0, 3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(
    st.binary()
    | st.builds(
        lambda at, junk: VALID[:at] + junk + VALID[at + 1 :],
        st.integers(0, len(VALID)),
        st.binary(max_size=2),
    )
    | st.dictionaries(FIELDS, SHAPED, max_size=3).map(
        lambda d: msgpack.packb({"v": 1, "id": "a", "prompt": "p", **d})
    )
)
def test_any_bytes_decode_or_give_a_typed_error(body):
    try:
        assert decode(body, Group).id
    except PipelineError as error:
        assert decode_outcome("a", body, "", "").code == error.code


@pytest.mark.parametrize(
    "field",
    [
        {"n": 0},
        {"n": limits.SAMPLES + 1},
        {"temperature": math.nan},
        {"temperature": -1},
        {"top_p": 0},
        {"top_p": 1.5},
        {"top_k": -2},
        {"max_tokens": 0},
        {"stop": [""]},
        {"repetition_penalty": 0},
        {"typical_p": 0.5},
    ],
)
def test_bad_sampling_names_its_field(field):
    with pytest.raises(InvalidRequest, match=next(iter(field))):
        Sampling(**field)


@pytest.mark.parametrize("prompt", ["", [], None, [-1], [1.5], [{"content": "no role"}]])
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(InvalidRequest, match="prompt"):
        make_job(prompt)


def test_limits_are_refused():
    deep = {}
    deep["self"] = deep
    with pytest.raises(InvalidRequest, match="nested"):
        make_job([1], meta=deep)
    with pytest.raises(InvalidRequest, match="larger"):
        make_job([1], meta={"a": "x" * (limits.META_BYTES + 1)})
    with pytest.raises(TooLarge):
        decode(bytes(limits.MESSAGE_BYTES + 1), Group)


def test_a_job_without_a_seed_gets_one():
    assert make_job([1]).seed != make_job([1]).seed


def test_ready_made_samples_skip_generation():
    assert route_for(make_job([1], completion_ids=[[2]]), ["generate", "reference"]) == ["reference"]
    with pytest.raises(InvalidRequest, match="generate"):
        route_for(make_job([1]), ["reference"])


def test_the_pipeline_and_the_stub_import_no_torch():
    code = "import sys, pipeline.cli.main, workers.cli.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_message_over_the_limit_keeps_its_own_error_code(monkeypatch):
    monkeypatch.setattr("pipeline.protocol.limits.MESSAGE_BYTES", 100)
    stops = ["x" * 50] * 4
    for too_much in (lambda: encode(Sampling(stop=stops)), lambda: encode_fields(stop=stops)):
        with pytest.raises(InvalidRequest, match="the limit is 100") as caught:
            too_much()
        assert caught.value.code == "too_large"
