from pipeline import Failure, Group, Sample
from pipeline.protocol.samples import EpisodeError
from pipeline.stats.tally import Tally

GRADED = Sample(token_ids=[1, 2, 3], loss_mask=[1, 0, 1], reward=1.5, rewards={"right": 1, "tidy": 1})
CUT = Sample(token_ids=[1, 2, 3, 4], finish_reason="length", reward=0.5, rewards={"tidy": 0.5})
UNGRADED = Sample(token_ids=[1, 2, 3], reward_error="it raised")
CRASHED = Sample(error=EpisodeError(code="agent_crashed", message="status 1"))
OUTCOMES = [
    Group(id="a", prompt="p", samples=[GRADED, CUT]),
    Failure("b", "stale", "too old", {}),
    Group(id="c", prompt="p", samples=[UNGRADED, CRASHED]),
    Failure("d", "invalid_request", "too long", {}),
]


def test_each_mean_is_over_what_has_a_value():
    assert Tally.of(OUTCOMES).metrics() == {
        "reward": 1.0,
        "reward/right": 1.0,
        "reward/tidy": 0.75,
        "length": 3.0,
        "truncated": 1 / 3,
        "errors": 0.5,
        "failed": 0.25,
        "dropped": 0.25,
    }


def test_no_reward_is_not_a_reward_of_zero():
    assert "reward" not in Tally.of(OUTCOMES[1:]).metrics()


def test_merged_tallies_equal_one_tally():
    tally = Tally.of(OUTCOMES[:1])
    tally.merge(Tally.model_validate_json(Tally.of(OUTCOMES[1:]).model_dump_json()))
    assert tally == Tally.of(OUTCOMES)
