"""The restart policy."""

import pytest

from pipeline import WorkerError
from pipeline.runtime.child import Child, RestartingChild
from pipeline.runtime.tasks import Backoff


def test_the_delay_doubles_up_to_a_limit_until_it_is_reset():
    backoff = Backoff(0.5, 30)
    assert [backoff.next_delay() for _ in range(2000)][:8] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    backoff.reset()
    assert (backoff.next_delay(), backoff.failures) == (0.5, 1)


@pytest.mark.expect_log("the thing ended with status 3")
@pytest.mark.parametrize(("max_crashes", "fatal_status", "starts"), [(1, None, 2), (None, 3, 1)])
async def test_it_gives_up_after_too_many_crashes_or_a_fatal_status(max_crashes, fatal_status, starts):
    children = []

    def start():
        children.append(Child(["/bin/sh", "-c", "exit 3"]))
        return children[-1]

    process = RestartingChild("thing", start, max_crashes=max_crashes)
    with pytest.raises(WorkerError, match=r"the thing cannot stay up \(exit status 3\)"):
        await process.keep_alive(is_fatal=lambda status: status == fatal_status)
    assert len(children) == starts
