"""What the index finds and in which order, and how little it reads to follow a prompt."""

import json

import pytest

from pipeline import Failure, Pipeline
from pipeline.image_folder import ImageFolder
from pipeline.outputs import steps
from pipeline.outputs.reading import read_outcomes
from pipeline.protocol.images import image_hash
from pipeline.rows import prompt_key
from pipeline.viewer.index import GroupIndex
from pipeline.viewer.sources import training
from pipeline.viewer.sources.training import TrainingSource
from pipeline.viewer.table import Outcome, Place, TableQuery
from tests.support.serving import rewarder, serving
from tests.support.viewer import group, plain_image, sample


def index_of(*groups):
    index = GroupIndex()
    for number, one in enumerate(groups):
        index.add(Outcome(one.id, one, None), Place(key=str(number), series="output", position=number))
    return index


async def read(source, **params):
    query = TableQuery(**params)
    while not (await source.read(query)).complete:
        pass
    return source.index.page(query)


@pytest.mark.parametrize(
    ("query", "samples"),
    [
        ({"finish": "length"}, [1]),
        ({"finish": "length", "min_sample_reward": 1}, []),
        ({"finish": "length", "version": 2}, []),
        ({"finish": "length", "text": "right"}, []),
        ({"finish": "length", "text": "2 + 2"}, [1]),
        ({"finish": "length", "problem": "samples"}, []),
        ({"max_sample_reward": 0, "version": 3, "text": "wrong"}, [1]),
        ({"text": "algebra", "task": "math"}, [None]),
        ({"task": "code"}, []),
    ],
)
def test_filters_hold_for_one_sample(query, samples):
    three = sample("right", 1, 2), sample("wrong", 0, 3, finish_reason="length"), sample("", reward_error="!")
    index = index_of(group("a", *three, meta={"type": "Algebra", "task": "math"}))
    assert [row.sample for row in index.page(TableQuery(**query)).rows] == samples


@pytest.mark.parametrize("sort", ["position", "id", "reward"])
@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_give_each_row_once_with_ties_and_missing_values(sort, order):
    index = index_of(*(group(str(i % 4), sample("a", [0.1, None, 1 / 3][i % 3])) for i in range(11)))

    def page(**params):
        return index.page(TableQuery(sort=sort, order=order, **params))

    pages = [page(limit=2)]
    while pages[-1].next:
        pages.append(page(limit=2, after=pages[-1].next))
        assert page(limit=2, after=pages[-1].previous).rows == pages[-2].rows
    assert [row for one in pages for row in one.rows] == page().rows


def test_prompts_that_differ_in_their_system_message_are_told_apart():
    def chat(system):
        return [{"role": "system", "content": "Be kind. " * 40 + system}, {"role": "user", "content": "Hi"}]

    index = index_of(group("a", prompt=chat("Rhyme.")), group("b", prompt=chat("Whisper.")))
    prompts = [row.prompt.split()[-2] for row in index.page(TableQuery(order="asc")).rows]
    assert prompts == ["Rhyme.", "Whisper."]


@pytest.mark.parametrize("lists", ["kept", "deleted", "outdated"])
async def test_following_a_prompt_indexes_only_its_groups(tmp_path, monkeypatch, lists):
    monkeypatch.setattr(training, "READ_SECONDS", -1)
    chat = [{"role": "user", "content": "Why?"}]
    saver = steps.BatchSaver(tmp_path)
    saver.save([group("x"), group("a", sample("1", 1), prompt=chat, meta={"samples": []})], staleness=0)
    saver.save([Failure("b", "stale", "old", {}, {"prompt": chat}), group("y")], staleness=0)
    if lists == "deleted":
        for path in tmp_path.glob("rollouts/.*.prompts"):
            path.unlink()
    if lists == "outdated":
        for path in tmp_path.glob("rollouts/step-*"):
            path.write_text(
                "".join(f"{json.dumps(json.loads(line))}\n" for line in path.read_text().splitlines())
            )
    source = TrainingSource(tmp_path)
    page = await read(source, prompt=prompt_key({"prompt": [{"content": "Why?", "role": "user"}]}))
    assert ([row.id for row in page.rows], page.indexed) == (["b", "a"], 2)
    assert [row.id for row in (await read(source)).rows] == ["y", "b", "a", "x"]


async def test_a_dropped_group_is_saved_with_its_prompt_and_its_picture(tmp_path, fake_url, run):
    file = plain_image("red")
    prompt = [{"role": "user", "content": [{"type": "image", "image": file}]}]
    job = {"completions": ["7", "7"], "meta": {"answer": 7}, "stages": ["reward"], "skip_uniform": True}
    async with Pipeline(fake_url, run) as pipe, serving(fake_url, run, rewarder("last_number")):
        await pipe.submit(prompt, **job)
        batch = await anext(pipe.results(groups=1, until_empty=True, save_to=tmp_path))
    [row] = (await read(TrainingSource(tmp_path))).rows
    assert (row.problem, row.image) == ("dropped", image_hash(file))
    assert ImageFolder(tmp_path / "rollouts").read([row.image]) == {row.image: file}
    assert list(read_outcomes(str(tmp_path / "rollouts/step-1.jsonl"))) == batch.dropped
