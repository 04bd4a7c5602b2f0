"""Checks of episodes: each equals its undisturbed run, and no `once` that had returned runs again."""

import json
from collections import Counter

from tests.chaos import actors
from tests.chaos.agent import TURNS
from tests.chaos.workload import GROUP_EPISODES
from workers.engine.stub import logprob_of


def read_rows(folder):
    """Return the rows that the ranks had, by id."""
    return {id: json.loads(row) for rank in range(actors.RANKS) for id, row in actors.history(folder, rank)}


def read_journal(folder):
    return [line.split() for line in (folder / "journal").read_text().splitlines()]


def is_same_group(row, undisturbed):
    """True if a group is whole, and equals its undisturbed run in all but the policy versions."""

    def without_versions(group):
        return {**group, "samples": [{**sample, "versions": None} for sample in group.get("samples", [])]}

    if len(row["samples"]) != GROUP_EPISODES or not all(map(is_whole_episode, row["samples"])):
        return False
    return without_versions(row) == without_versions(undisturbed)


def is_whole_episode(sample):
    """True if an episode has its reward and five replies in one sequence, with logprobs and versions."""
    if sample.get("reward", -1) < 0 or sample.get("branches"):
        return False
    mask = sample["loss_mask"]
    replies = [message["content"] for message in sample["messages"] if message["role"] == "assistant"]
    drawn = [position for position, has_loss in enumerate(mask) if has_loss]
    stub_logprobs = list(map(logprob_of, sample["token_ids"]))
    spanned = [position for span in sample["versions"] for position in range(span["start"], span["end"])]
    return (
        len(replies) == TURNS
        and bytes(sample["token_ids"][position] for position in drawn).decode() == "".join(replies)
        and sample["logprobs"] == [value * bit for value, bit in zip(stub_logprobs, mask, strict=True)]
        and all(sample["ref_logprobs"][position] == stub_logprobs[position] for position in drawn)
        and spanned == drawn
    )


def check_journal(journal, paced=False):
    """Return the tool calls that were repeated against the promise, and counts of the other events.

    Once a call has returned, it must not run again, and must always return the same result. A call that
    began before Redis lost its data is exempt. In a `paced` run, a stale group runs its calls once more.
    """
    began = set()  # the attempts and calls that ran since the last loss of data
    returned = {}  # by call, the attempt whose result it was
    episodes = set()
    calls = set()
    repeated = []
    counts = Counter(restarts=0, replayed_calls=0, calls_run_again=0)
    for line in journal:
        match line:
            case ["data_lost"]:
                began.clear()
                returned.clear()
            case ["started", _, episode]:
                counts["restarts"] += episode in episodes
                episodes.add(episode)
            case ["ran", attempt, call]:
                if call in returned:
                    repeated.append(call)
                    del returned[call]
                else:
                    counts["calls_run_again"] += call in calls
                began.add((attempt, call))
                calls.add(call)
            case ["returned", attempt, call, source]:
                counts["replayed_calls"] += source != attempt
                if (source, call) in began and returned.setdefault(call, source) != source:
                    repeated.append(call)
    if paced:
        repeated = [call for call, times in Counter(repeated).items() if times > 1]
    return repeated, {"calls": len(calls), **counts}
