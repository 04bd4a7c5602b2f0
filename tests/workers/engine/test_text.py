"""Stop strings and streamed text, against decoding the whole sample at each token."""

import random

import pytest

from pipeline import Sampling
from workers.engine.stop import StopChecker, TextStream
from workers.engine.stub import ByteTokenizer
from workers.text.tokenizer import Tokenizer

WORDS = ["the", " answer", " is", "\n", "\n\n", "</", "a>", " 日本", "語", "🙂", "é", " ", "."]


@pytest.fixture(params=["bytes", "tiny"])
def tokenizer(request, tiny):
    return ByteTokenizer() if request.param == "bytes" else Tokenizer(tiny())


def test_a_sample_ends_at_its_first_stop_string_and_its_pieces_join_into_its_text(tokenizer):
    rng, prompt = random.Random(0), tokenizer.encode("Say:")
    for _ in range(60):
        text = "".join(rng.choices(WORDS, k=20))
        start = rng.randrange(len(text))
        strings = [text[start : start + rng.randint(1, 6)], "never"]
        stop = StopChecker(tokenizer, prompt, Sampling(stop=strings, ignore_eos=True))
        stream, sent, token_ids = TextStream(stop), "", []
        for token in tokenizer.encode(text):
            token_ids.append(token)
            finished = strings[0] in tokenizer.decode(token_ids, prompt)
            assert stop.finish_reason(token_ids) == ("stop" if finished else None)
            if rng.random() < 0.1:  # another worker takes over
                stream = TextStream(stop, len(sent))
            sent += stream.read(token_ids, finished)
            if finished:
                break
        assert sent == text.partition(strings[0])[0]


def test_streaming_is_prompt_and_decodes_each_token_a_few_times(tokenizer, monkeypatch):
    token_ids, decode, decoded = tokenizer.encode("".join(WORDS) * 20), tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, after, special: decoded.extend(ids) or decode(ids, after, special)
    )
    stream = TextStream(StopChecker(tokenizer, token_ids[:1], Sampling()))
    pieces = [stream.read(token_ids[: end + 1], finished=False) for end in range(len(token_ids))]
    assert "".join(pieces) == "".join(WORDS) * 20
    assert len(decoded) < 10 * len(token_ids)
