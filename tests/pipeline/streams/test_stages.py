"""Stages are `kind[:name]`, in Python and in the Lua scripts alike."""

import pytest

from pipeline import InvalidRequest, NoWorkers, Pipeline
from pipeline.protocol.stages import KINDS, Stage
from pipeline.streams.transport.connection import Connection, load_script
from tests.support.serving import Scripted, serving, state

LIST_KINDS = b"""
local rows = {}
for name, kind in pairs(KINDS) do
  rows[#rows + 1] = { name, kind.backlog and 1 or 0, kind.saves_progress and 1 or 0,
    kind.takes_groups and 1 or 0 }
end
return rows
"""


def role_for(stage):
    role = Scripted()
    role.stage = stage
    return role


@pytest.mark.parametrize(
    ("text", "kind", "name"),
    [("generate", "generate", None), ("reference:big", "reference", "big"), ("split:0:4", "split", "0:4")],
)
def test_a_stage_is_parsed_and_written_back(text, kind, name):
    stage = Stage.parse(text)
    assert (stage.kind, stage.name, str(stage)) == (kind, name, text)


@pytest.mark.parametrize(
    "text", ["", "score", "reference:", "reference:a,b", "reference:a b", "generate:big"]
)
def test_a_malformed_stage_is_refused_by_name(text):
    with pytest.raises(InvalidRequest, match=f"stage '{text}'"):
        Stage.parse(text)


@pytest.mark.parametrize("last", ["split:0:4", "score", "reference:big"])
async def test_a_route_takes_only_stages_for_groups_and_each_once(fake_url, run, last):
    async with Pipeline(fake_url, run) as pipe:
        with pytest.raises(InvalidRequest, match="at most once"):
            await pipe.submit([1], stages=["generate", "reference:big", last])


async def test_the_scripts_have_the_same_kinds_as_python(url, run):
    async with Connection(url, run) as connection:
        rows = await connection.redis.eval(load_script().source + LIST_KINDS, 1, connection.prefix)
    assert {name.decode(): properties for name, *properties in rows} == {
        name: [kind.paced, kind.saves_progress, kind.takes_groups] for name, kind in KINDS.items()
    }


async def test_a_job_reaches_the_role_of_a_named_stage_and_no_other(url, run):
    big = role_for("reference:big")
    others = role_for("reference"), role_for("reference:small")
    async with Pipeline(url, run) as pipe, serving(url, run, Scripted(), big, *others):
        group = await pipe.generate([1], id="q", stages=["generate", "reference:big"])
        status = await state(url, run)
    assert group.stages == ["generate", "reference:big"]
    assert [role.begun for role in (big, *others)] == [["q"], [], []]
    assert status["stages"]["reference:big"]["finished"] == 1
    assert "reference:big" in [worker["role"] for worker in status["workers"]]


async def test_a_named_stage_without_a_worker_shows_while_it_has_jobs(url, run):
    async with Pipeline(url, run, worker_timeout=0.1, lease=1) as pipe:
        await pipe.submit([1], completion_ids=[[2]], stages=["reference:big"])
        stage = (await state(url, run))["stages"]["reference:big"]
        assert (stage["backlog"], stage["workers"]) == (1, 0)
        with pytest.raises(NoWorkers, match="reference:big"):
            await anext(pipe.results())
    async with Pipeline(url, run) as pipe, serving(url, run, role_for("reference:big")):
        await anext(pipe.results())
    assert "reference:big" not in (await state(url, run))["stages"]
