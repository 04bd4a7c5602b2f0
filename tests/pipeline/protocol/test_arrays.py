"""Arrays stay packed until they are read, and nobody who reads them can tell."""

import copy
import json
import math
import pickle
import struct

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Group, InvalidRequest, Sample, Sampling
from pipeline.protocol.arrays import PackedArray
from pipeline.protocol.codec import decode, decode_async, encode, encode_async

COLUMNS = {
    "token_ids": [5, 70_000, 2**31 - 1],
    "logprobs": [-0.5, -0.25, 0.0],
    "kept_logmass": [-0.1, -0.2, -0.3],  # not float32
    "ref_logprobs": [-1.0, -2.0, -3.0],
    "top_token_ids": [[1, 2], [3, 4], [5, 6]],
    "top_logprobs": [[-1.0, -2.0], [-3.0, -4.0], [-5.0, -6.0]],
}
GROUP = Group(id="a", prompt_ids=[1, 2], samples=[Sample(**COLUMNS)])
FORMATS = {"int32": "i", "float32": "f", "float64": "d"}


def received():
    return decode(encode(GROUP), Group)


def packed_fields(group):
    fields = {**vars(group), **vars(group.samples[0])}
    return {name for name, value in fields.items() if isinstance(value, PackedArray)}


def wire(dtype, shape, *values):
    return {"dtype": dtype, "shape": shape, "data": struct.pack(f"<{len(values)}{FORMATS[dtype]}", *values)}


def decode_sample(**fields):
    return decode(msgpack.packb({"v": 1, **fields}), Sample)


@pytest.mark.parametrize("name", COLUMNS)
def test_reading_a_field_gives_a_true_list_and_unpacks_no_other(name):
    group = received()
    value = getattr(group.samples[0], name)
    assert type(value) is list
    assert json.dumps(value) == json.dumps(COLUMNS[name])
    assert getattr(group.samples[0], name) is value
    assert packed_fields(group) == {"prompt_ids", *COLUMNS} - {name}


async def test_a_message_passes_through_without_unpacking():
    group = await decode_async(encode(GROUP), Group)
    assert (group.num_prompt_tokens, group.samples[0].num_tokens) == (2, 3)
    assert await encode_async(group) == encode(GROUP)
    assert packed_fields(group) == {"prompt_ids", *COLUMNS}


def test_changes_to_a_received_message_travel():
    group = received()
    group.prompt_ids.append(3)
    group.samples[0].top_token_ids[1][0] = 9
    group.samples[0].logprobs = None
    again = decode(encode(group), Group)
    assert again.prompt_ids == [1, 2, 3]
    assert again.samples[0].top_token_ids == [[1, 2], [9, 4], [5, 6]]
    assert again.samples[0].logprobs is None


@pytest.mark.parametrize(
    "view",
    [
        repr,
        str,
        lambda group: json.dumps(group.row()),
        lambda group: json.dumps(group.model_dump()),
        lambda group: json.dumps(group.model_dump(mode="json", exclude_defaults=True)),
        lambda group: json.dumps(group.model_dump(serialize_as_any=True)),
        lambda group: json.dumps(dict(group.samples[0])),
        lambda group: group.model_dump_json(),
    ],
)
def test_a_packed_message_is_shown_as_one_of_lists(view):
    assert view(received()) == view(GROUP)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda group: pickle.loads(pickle.dumps(group)),  # as torch.distributed sends objects
        lambda group: group.model_copy(deep=True),
        lambda group: Group(**vars(group)),
    ],
)
def test_copies_are_equal(duplicate):
    assert duplicate(received()) == GROUP
    assert duplicate(GROUP) == received()
    assert duplicate(received()) == received()
    assert duplicate(received()).prompt_ids + [3] == [1, 2, 3]  # noqa: RUF005


def test_messages_that_differ_in_one_number_are_not_equal():
    other = GROUP.model_copy(update={"prompt_ids": [1, 3]})
    assert received() != other
    assert received() != decode(encode(other), Group)


def test_a_deep_copy_has_lists_of_its_own():
    group = received()
    copy.deepcopy(group).samples[0].token_ids.clear()
    assert group == GROUP


def test_a_subclass_keeps_defaults_and_reads_lists():
    class Tagged(Sample):
        tag: str = ""

    assert Tagged().token_ids == []
    assert type(decode(encode(GROUP.samples[0]), Tagged).logprobs) is list


@given(st.sampled_from(["float32", "float64"]), st.binary(min_size=8, max_size=8), st.booleans())
def test_packed_floats_are_valid_exactly_if_their_numbers_are(dtype, data, huge):
    if huge:
        data = data[:7] + (b"\xff" if dtype == "float32" else b"\x47")
    values = [value for [value] in struct.iter_unpack(f"<{FORMATS[dtype]}", data)]
    fields = {"token_ids": [1] * len(values), "logprobs": {**wire(dtype, [len(values)]), "data": data}}
    if all(abs(value) <= 3e38 for value in values):
        assert decode_sample(**fields).logprobs == values
    else:
        with pytest.raises(InvalidRequest, match="logprobs"):
            decode_sample(**fields)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("token_ids", wire("int32", [2], 1, -1)),
        ("token_ids", wire("float32", [2], 1, 2)),
        ("token_ids", wire("int32", [2, 1], 1, 2)),
        ("token_ids", wire("int32", [3], 1, 2)),
        ("logprobs", wire("float32", [2], 0, math.nan)),
        ("logprobs", wire("float32", [2], -math.inf, 0)),
        ("logprobs", wire("float32", [2], 0, 3.2e38)),
        ("logprobs", wire("float64", [2], 0, -1e39)),
        ("logprobs", wire("float64", [2], 0, math.inf)),
        ("logprobs", wire("float32", [3], 0, 0, 0)),
        ("logprobs", wire("float32", [2, 1], 0, 0)),
        ("top_token_ids", wire("int32", [2, 2], 1, 2, 3, -4)),
        ("top_token_ids", wire("int32", [2], 1, 2)),
        ("top_token_ids", wire("int32", [1, 2], 1, 2)),
        ("top_logprobs", wire("float32", [2, 0])),
        ("top_logprobs", wire("float32", [2, 1], 0, math.nan)),
    ],
)
def test_a_bad_array_is_refused_when_it_is_decoded(name, array):
    with pytest.raises(InvalidRequest, match=name):
        decode_sample(**{"token_ids": wire("int32", [2], 1, 2), name: array})


def test_empty_arrays_and_integer_logprobs_are_read():
    assert decode_sample(top_token_ids=wire("int32", [0, 2**62])).top_token_ids == []
    assert decode_sample(top_logprobs=wire("float32", [0])).top_logprobs == []
    assert repr(decode_sample(token_ids=[1], logprobs=wire("int32", [1], -2)).logprobs) == "[-2.0]"


async def test_top_logprobs_count_towards_encoding_on_a_thread(monkeypatch):
    offloaded = []

    async def to_thread(function, message):
        offloaded.append(message.id)
        return function(message)

    monkeypatch.setattr("asyncio.to_thread", to_thread)
    samples = [Sample(token_ids=[1] * 1000)]
    await encode_async(Group(id="small", prompt_ids=[1], samples=samples))
    await encode_async(Group(id="wide", prompt_ids=[1], samples=samples, sampling=Sampling(top_logprobs=20)))
    await encode_async(Group(id="long prompt", prompt_ids=[1] * 20_000))
    assert offloaded == ["wide", "long prompt"]
