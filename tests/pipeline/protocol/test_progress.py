"""Progress records rebuild a group exactly, in bytes that grow with its tokens."""

from hypothesis import given
from hypothesis import strategies as st

from pipeline import Sampling
from pipeline.protocol.messages import GenerateJob
from pipeline.protocol.progress import ProgressWriter, read_records
from workers.engine.samples import SampledToken, SampleWriter, new_sample

SAMPLING = Sampling(n=3, top_p=0.5, top_logprobs=2)


def start(saved=b"", **fields):
    group = GenerateJob(id="q", sampling=SAMPLING, **(fields or {"prompt": "hi"}))
    log = ProgressWriter(group, saved, lambda _, sample, sent: "x" * (len(sample.token_ids) - 1 - sent))
    group.prompt_ids = group.prompt_ids or [len(saved)]  # as a template may differ on another day
    group.samples = group.samples or [new_sample(SAMPLING) for _ in range(3)]
    return group, log


def draw(group, index, version=0):
    token = len(group.samples[index].token_ids)
    SampleWriter(group.samples[index]).append(SampledToken(token, -0.5, -0.25, [1, 2], [-1.0, -2.0]), version)


@given(st.lists(st.sampled_from([0, 1, 2, "version", "save", "move"]), max_size=40))
def test_a_group_survives_any_number_of_moves(actions):
    group, log = start()
    version, saved = 0, b""
    for action in [0, *actions, "move"]:
        if action == "version":
            version += 1
        elif action in ("save", "move"):
            saved += log.next_record()
        else:
            draw(group, action, version)
        if action == "move":
            resumed, log = start(saved)
            assert resumed == group
            group = resumed


def test_ten_times_the_tokens_take_at_most_ten_times_the_bytes_and_the_prompt_travels_once():
    def log_bytes(tokens, prompt_len):
        group, log = start(prompt_ids=[7] * prompt_len, watcher="0" * 32)
        saved = b""
        for position in range(tokens):
            draw(group, 0)
            if position % 20 == 19:
                saved += log.next_record()
        assert "".join(record.tails[0].sample.text for record in read_records(saved)) == "x" * (tokens - 1)
        return len(saved)

    assert log_bytes(16_000, 1) <= 10 * log_bytes(1600, 1)
    assert log_bytes(1600, 100_000) - log_bytes(1600, 1) < 4 * 100_000 + 20
