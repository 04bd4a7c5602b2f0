"""Each logprob entry is true to its token's bytes, in byte-level and in SentencePiece vocabularies."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from pipeline import InvalidRequest, Sample
from pipeline.gateway.handlers import GatewayConfig
from pipeline.gateway.openai import find_token_namer
from pipeline.gateway.replies import TextCursor, TokenNamer, chat_logprobs, json_fragments, text_logprobs
from pipeline.inputs.vocabulary import Vocabulary
from pipeline.protocol.status import WorkerInfo

TEXT = "a é€ 🙂\n\x00b"


def byte_level():
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def sample_of(ids, text="", **fields):
    return Sample(token_ids=ids, logprobs=[-1.0] * len(ids), text=text, **fields)


def columns(sample, tokenizer):
    lazy = text_logprobs(sample, 0, TokenNamer(Vocabulary(tokenizer)), TextCursor(), shift=0)
    return {name: list(column) for name, column in lazy.items()}


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(("build", "text"), [(byte_level, TEXT), (byte_fallback, f" {TEXT}")])
def test_the_bytes_of_the_entries_join_into_the_text(build, text, by_id):
    ids = build().encode(TEXT).ids
    reply = chat_logprobs(sample_of(ids), 0, TokenNamer(Vocabulary(build()), by_id=by_id))
    entries = json.loads("".join(json_fragments(reply)))["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == text.encode()
    names = [entry["token"] for entry in entries]
    if by_id:
        assert names == [f"token_id:{id}" for id in ids]
    else:
        assert names[-7:] == [*(rf"bytes:\x{byte}" for byte in ("f0", "9f", "99", "82")), "\n", "\x00", "b"]


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_no_two_top_logprobs_share_a_key(build):
    ids = list(range(build().get_vocab_size() + 2))  # with two ids that only the model has
    logprobs = [-float(id) for id in ids]
    [top] = columns(sample_of([0], top_token_ids=[ids], top_logprobs=[logprobs]), build())["top_logprobs"]
    assert list(top.values()) == logprobs


def test_the_sampled_token_keeps_its_name_beside_a_likelier_one_with_the_same_text():
    tokenizer = byte_fallback()
    letter, byte = map(tokenizer.token_to_id, ["a", "<0x61>"])
    found = columns(sample_of([byte], top_token_ids=[[letter]], top_logprobs=[[-0.5]]), tokenizer)
    assert (found["tokens"], found["top_logprobs"]) == (["a"], [{f"token_id:{letter}": -0.5, "a": -1.0}])


async def test_a_tokenizer_that_is_not_the_workers_is_refused(tmp_path):
    byte_level().save(str(tmp_path / "tokenizer.json"))
    config = GatewayConfig(max_body=1, tokenizer=str(tmp_path))
    same, other = (
        WorkerInfo(tokenizer=Vocabulary(build()).fingerprint) for build in (byte_level, byte_fallback)
    )
    assert (await find_token_namer(same, config))(0) == "!"
    with pytest.raises(InvalidRequest, match="--tokenizer"):
        await find_token_namer(other, config)


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_an_offset_is_the_character_in_which_a_token_starts(build):
    encoding = build().encode(TEXT)
    offsets = columns(sample_of(encoding.ids, TEXT), build())["text_offset"]
    assert offsets == [start for start, _ in encoding.offsets]


@pytest.mark.parametrize(("text", "offsets"), [("ab", [0, 1, 1]), ("a<é>b", [0, 1, 4])])
def test_a_special_token_takes_room_only_if_the_text_shows_it(text, offsets):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<é>"])
    found = columns(sample_of(tokenizer.encode("a<é>b").ids, text), tokenizer)
    assert (found["tokens"], found["text_offset"]) == (["a", "<é>", "b"], offsets)
