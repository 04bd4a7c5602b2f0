"""Short chaos runs. `python -m tests.chaos` makes long ones."""

import pytest

from tests.chaos.checks import CLEAN
from tests.chaos.fleet import JUDGE_FAULTS, STUB_FAULTS
from tests.chaos.harness import chaos, episode_chaos

pytestmark = pytest.mark.slow


async def test_every_kind_of_fault_once(program, tmp_path):
    verdict, summary = await chaos(program, tmp_path, jobs=4000, faults=25, large=2)
    assert (verdict, len(summary["faults"])) == (CLEAN, 25)
    assert summary["hits"].keys() == {*STUB_FAULTS, *JUDGE_FAULTS} - {"unmount store"}
    assert min(summary["poison"], *summary["by_rank"]) >= 1
    assert summary["versions"] > 5


@pytest.mark.parametrize("setup", ["sentinel", "cluster"])
async def test_failover_also_to_a_lagging_replica(program, tmp_path, setup):
    kinds = ["fail_over", "fail_over_lagging"]
    verdict, summary = await chaos(program, tmp_path, jobs=4000, faults=2, setup=setup, kinds=kinds)
    assert verdict == CLEAN
    assert "redis_interrupted" in summary["named"]


async def test_episodes_survive_kills_of_their_workers_and_of_redis(program, tmp_path):
    kinds = ["kill episode", "kill generate", "restart"]
    verdict, summary = await episode_chaos(program, tmp_path, episodes=40, faults=3, kinds=kinds)
    assert (verdict, summary["calls"]) == (CLEAN, 200)
    assert min(summary["restarts"], summary["replayed_calls"]) >= 1


async def test_paced_episodes_survive_their_services_sick_hosts_and_a_full_redis(program, tmp_path):
    hits = ["stop tool", "limit tool", "sicken episode", "stop judge"]
    options = {"episodes": 200, "faults": 5, "kinds": [*hits, "fill_memory"], "paced": True}
    verdict, summary = await episode_chaos(program, tmp_path, **options)
    assert verdict == CLEAN
    assert summary["hits"].keys() >= {"stop tool", "limit tool", "sicken episode", "regenerated"}
