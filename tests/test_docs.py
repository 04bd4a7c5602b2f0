"""The docs' Python runs, their commands have real flags, and their links lead somewhere."""

import ast
import asyncio
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from pipeline import Pipeline, Sampling
from tests.support.commands import COMMANDS
from tests.support.models import build, oracle
from tests.support.processes import until
from tests.support.serving import Sharing, rewarder, serving, state
from tests.support.stores import perturb
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate
from workers.roles.split import Split

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
}
EXAMPLES = [
    (name, code)
    for name, text in PAGES.items()
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
]
LOOPS = [code for _, code in EXAMPLES if "train_step" in code]
OTHERS = [
    pytest.param(code, '"reward"' in code or "evaluate(" in code, id=page)
    for page, code in EXAMPLES
    if code not in LOOPS
]
README_LOOP, RESTART_LOOP, RANKS_LOOP = LOOPS
# The loop that "Several epochs" in docs/training.md describes
EPOCHS_LOOP = """
from pipeline import BlockingPipeline, Sampling
from workers import Publisher, to_tensors

sampling, stages = Sampling(n=8, max_tokens=16), ["generate", "reward"]
with BlockingPipeline(URL) as pipe, Publisher(STORE, URL) as weights:
    weights.publish(model)
    for epoch in range(2):
        for number, (question, answer) in enumerate(problems):
            pipe.submit(question, sampling, id=f"{epoch}/{number}", meta={"answer": answer}, stages=stages)
        for batch in pipe.results(groups=4, max_staleness=0, until_empty=True):
            if batch.groups:
                train_step(model, to_tensors(batch))
                weights.publish(model)
            batch.commit()
"""


class Crash(Exception):
    """Ends a training loop in mid-step."""


class Reader:
    """Runs examples as a reader would, with the names that the docs leave to them."""

    def __init__(self, url, tiny, folder):
        self.url = url
        self.names = {
            "URL": url,
            "MODEL": tiny(),
            "STORE": folder / "store",
            "FOLDER": folder / "saved",
            "CHECKPOINT": folder / "checkpoint.pt",
        }

    async def run(self, code, **names):
        def execute():
            work = eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(work):
                asyncio.run(work)

        names.update(self.names)
        await asyncio.to_thread(execute)

    async def train(self, code, problems, *, crash_after=None, step=None, model=None, **names):
        """Run a training loop. Returns the groups of each step; a problem's answer is its number."""
        steps = []

        def train_step(model, tensors):
            batch = inspect.currentframe().f_back.f_globals["batch"]
            if len(steps) == crash_after:
                raise Crash
            steps.append(batch.groups if batch else [])
            assert (len(tensors.input_ids) if tensors else 0) == 8 * len(steps[-1])
            if step:
                step(model, batch)

        problems = [(f"{number} + 0?", number) for number in range(problems)]
        with pytest.raises(Crash) if crash_after is not None else nullcontext():
            await self.run(code, model=model or build(), problems=problems, train_step=train_step, **names)
        return steps


@pytest.fixture
def graded():
    """Whether the run has a reward worker, whose process is most of an example's time."""
    return True


@pytest.fixture
async def reader(tiny, server, tmp_path, graded):
    engine = NativeEngine(ModelRunner(tiny(), "cpu", cache_gib=0.1))
    back = ModelRunner(tiny(), "cpu", None, slice(3, None), cache_gib=0.1)
    roles = (
        lambda connection: Generate(engine, connection),
        Sharing(engine),
        Sharing(engine, "big"),
        lambda connection: Split(back, connection),
        *([rewarder("last_number", processes=1)] if graded else []),
    )
    async with serving(server.url, "default", *roles):
        yield Reader(server.url, tiny, tmp_path)


def answers(steps):
    return sorted(group.meta["answer"] for groups in steps for group in groups)


@pytest.mark.parametrize(("code", "graded"), OTHERS)
async def test_an_example_runs(code, reader):
    async def tokens():
        return sum(worker.get("tokens", 0) for worker in (await state(reader.url, "default"))["workers"])

    await reader.run(code, model=build(), problems=[("1 + 1?", 2)] * 6)
    async with Pipeline(reader.url) as pipe:
        assert [failure async for batch in pipe.results(until_empty=True) for failure in batch.failures] == []
    await until(tokens)


async def test_the_readme_trains_on_every_problem(reader):
    steps = await reader.train(README_LOOP, 6)
    assert ([len(groups) for groups in steps], answers(steps)) == ([4, 2], list(range(6)))


@pytest.mark.slow
async def test_the_readme_started_again_gets_groups_from_its_own_weights(reader):
    await reader.train(README_LOOP, 8, crash_after=1, step=lambda model, _: perturb(model, 0, share=0.5))
    # Finished groups of the first attempt's last weights lie in the queue.
    async with Pipeline(reader.url) as pipe:
        await pipe.submit(
            "left", Sampling(n=8, max_tokens=4), meta={"answer": -1}, stages=["generate", "reward"]
        )
        batch = await anext(pipe.results(groups=5))
        assert 2 in {group.version for group in batch.groups}

    steps = await reader.train(README_LOOP, 1)
    assert len(answers(steps)) == 6
    fresh = build()
    for group in (group for groups in steps for group in groups):
        sample = group.samples[0]
        assert sample.logprobs == pytest.approx(oracle(fresh, group.prompt_ids, sample.token_ids), abs=1e-3)


async def test_each_epoch_trains_on_every_problem(reader):
    steps = await reader.train(EPOCHS_LOOP, 5)
    assert [answers(steps[:2]), answers(steps[2:])] == [list(range(5))] * 2
    assert [{group.version for group in groups} for groups in steps] == [{1}, {2}, {3}, {4}]


@pytest.mark.expect_log("is already known")
async def test_a_restart_trains_on_every_problem_once(reader):
    before = await reader.train(RESTART_LOOP, 7, crash_after=2)
    after = await reader.train(RESTART_LOOP, 7)
    assert (len(before), answers(before + after)) == (2, list(range(7)))


class Collective:
    """The calls of `torch.distributed` that the docs use, for ranks that are threads."""

    def __init__(self, rank, values, barrier):
        self.get_rank = lambda: rank
        self.get_world_size = lambda: len(values)
        self.barrier = lambda: barrier.wait(60)
        self._values = values

    def all_gather_object(self, values, value):
        self._values[self.get_rank()] = value
        self.barrier()
        values[:] = self._values
        self.barrier()


async def test_the_loop_for_several_ranks_ends_when_the_problems_do_not_divide(reader):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))  # each rank takes a thread
    values, barrier, saved = [None] * 4, threading.Barrier(4), []
    names = {"model": build(), "states": [], "save_checkpoint": lambda _, states: saved.append(states)}
    ranks = await asyncio.gather(
        *(reader.train(RANKS_LOOP, 18, dist=Collective(rank, values, barrier), **names) for rank in range(4))
    )
    assert [len(steps) for steps in ranks] == [3] * 4
    assert answers(groups for steps in ranks for groups in steps) == list(range(18))
    assert all(group.version == step + 1 for steps in ranks for step in range(3) for group in steps[step])
    assert sorted(int(id) for state in saved[-1] for id in state["consumed"]) == list(range(18))


@pytest.mark.parametrize("page", PAGES)
def test_flags_and_links_exist(page):
    text = PAGES[page].replace("\\\n", "")  # a command may go on in the next line
    for name, rest in re.findall(r"\brollstream ([a-z]+) ([^`\n]*)", re.sub(r'"[^"\n]*"', "", text)):
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", rest)) <= {
            flag for one in COMMANDS[name].params for flag in one.opts
        }
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", text):
        target, _, anchor = link.partition("#")
        linked = (ROOT / page).parent / target if target else ROOT / page
        assert linked.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            ]
