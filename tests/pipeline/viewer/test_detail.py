"""Which text a group's tokens get, and which replies of an episode count as sampled."""

import pytest
from transformers import AutoTokenizer

from pipeline import Sample
from pipeline.inputs.vocabulary import load_vocabulary
from pipeline.viewer.detail import GroupDetail, Tokens
from pipeline.viewer.table import Outcome
from tests.support.viewer import branching_episode, group, sample

TEXT = "It costs 42 €."


@pytest.mark.parametrize(
    ("ids", "fingerprint", "is_true"),
    [
        ("stub", None, True),
        ("stub", "ours", True),  # a reference has scored it
        ("ours", None, True),
        ("ours", "ours", True),
        ("other", None, False),
        ("other", "other", False),
    ],
)
def test_tokens_get_their_true_text_or_a_notice(tiny, ids, fingerprint, is_true):
    vocabulary = load_vocabulary(tiny())
    ours = AutoTokenizer.from_pretrained(tiny()).encode(TEXT, add_special_tokens=False)
    ids = {"stub": list(TEXT.encode()), "ours": ours, "other": [id + 1 for id in ours]}[ids]
    one = group("g", Sample(token_ids=ids, text=TEXT))
    one.prompt_ids = ids
    one.tokenizer = vocabulary.fingerprint if fingerprint == "ours" else fingerprint
    detail = GroupDetail.of(Outcome("g", one, None), vocabulary)
    pieces = Tokens.of(one.samples[0], one, vocabulary).pieces
    if is_true:
        assert ("".join(pieces), detail.rendered_prompt, detail.vocabulary_notice) == (TEXT, [TEXT], None)
    else:
        assert (pieces, detail.rendered_prompt) == (None, None)
        assert "another tokenizer" in detail.vocabulary_notice


def test_ids_that_cannot_be_checked_get_a_notice(tiny):
    outcome = Outcome("g", group("g", Sample(token_ids=[40])), None)
    assert "may be wrong" in GroupDetail.of(outcome, load_vocabulary(tiny())).vocabulary_notice


def test_without_a_vocabulary_no_reply_is_guessed_to_be_the_agents():
    episode = branching_episode()
    episode.samples[0].text = "not what its bytes spell"
    _, branch = GroupDetail.of(Outcome("g", episode, None), None).samples[0].sequences
    origins = [message.origin for message in branch.messages if message.role == "assistant"]
    assert origins == ["unknown", "unknown", "sampled"]


def test_the_mask_of_a_rollout_made_elsewhere_is_not_called_forced():
    outcome = Outcome("g", group("g", sample("abc", loss_mask=[1, 0, 1])), None)
    [sequence] = GroupDetail.of(outcome, None).samples[0].sequences
    assert (sequence.loss_tokens, sequence.forced_tokens) == (2, 0)


def test_a_reply_that_only_reads_like_a_later_one_is_the_agents():
    episode = branching_episode()
    episode.samples[0].messages[-1]["content"] = "e"
    _, branch = GroupDetail.of(Outcome("g", episode, None), None).samples[0].sequences
    origins = [message.origin for message in branch.messages if message.role == "assistant"]
    assert origins == ["sampled", "agent", "sampled"]
