"""The viewer's API, on each kind of source."""

import asyncio
import gzip
import itertools
import shutil
import time

import httpx
import pytest
from transformers import AutoTokenizer

from pipeline import Failure, InvalidRequest, Pipeline, Sampling
from pipeline.outputs import steps
from pipeline.outputs.jsonl import settings_path, write_settings
from pipeline.protocol.images import decode_image, image_hash
from pipeline.stats.tally import Tally
from pipeline.streams import history
from pipeline.streams.transport.connection import Connection
from pipeline.viewer.app import create
from pipeline.viewer.sources import live, output, training
from pipeline.viewer.sources.live import LiveSource
from pipeline.viewer.sources.output import OutputSource
from pipeline.viewer.sources.training import TrainingSource
from tests.support.outputs import FIXTURES, write
from tests.support.processes import until
from tests.support.serving import Scripted, serving, stubs
from tests.support.viewer import append, episode, group, plain_image, sample, with_images

OUTCOMES = [
    group("a", sample("Straße", 1, rewards={"x": 3}), sample("no", 0, rewards={"x": 3})),
    group("b", sample("100%_sure", 2, 2, rewards={"x": 1}), sample("long" * 9, 1, 5, finish_reason="length")),
    group(
        "c", sample("stop", reward_error="ZeroDivisionError"), prompt=[{"role": "user", "content": "Why?"}]
    ),
    Failure("d", "prompt_too_long", "9000 tokens", {}),
    Failure("e", "uniform_rewards", "all are 1", {}),
]


class Api:
    def __init__(self, source, **options):
        transport = httpx.ASGITransport(create(source, **options))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://localhost:8800")

    async def get(self, route, status=200, **params):
        response = await self.http.get(f"/api/{route}", params=params)
        assert response.status_code == status, response.text
        return response.json()

    async def whole(self, route, **params):
        while not (reply := await self.get(route, **params))["complete"]:
            pass
        return reply

    async def ids(self, **params):
        return "".join(
            row["id"] for row in (await self.whole("groups", **{"order": "asc", **params}))["rows"]
        )

    async def place(self, id):
        [row] = [row for row in (await self.whole("groups"))["rows"] if row["id"] == id]
        return {"key": row["key"], "id": id}


@pytest.fixture
def out(tmp_path):
    return append(tmp_path / "out.jsonl", OUTCOMES)


@pytest.fixture
def row_by_row(monkeypatch):
    for module in (output, training):
        monkeypatch.setattr(module, "READ_SECONDS", -1)


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ({}, "abcde"),
        ({"order": "desc", "offset": 1, "limit": 2}, "dc"),
        ({"sort": "reward", "order": "desc", "limit": 2}, "ba"),
        ({"sort": "reward/x", "order": "desc", "limit": 2}, "ab"),
        ({"sort": "length"}, "cabde"),
        ({"sort": "'); DROP TABLE groups; --"}, "abcde"),
        ({"start": 2, "end": 3}, "bc"),
        ({"text": "STRASSE"}, "a"),
        ({"text": "%_"}, "b"),
        ({"text": "why?"}, "c"),
        ({"text": "9000"}, "d"),
        ({"text": "user"}, ""),
        ({"min_reward": 1}, "b"),
        ({"max_reward": 0.5}, "a"),
        ({"version": 5}, "b"),
        ({"version": 3}, ""),
        ({"finish": "length"}, "b"),
        ({"problem": "any"}, "cd"),
        ({"problem": "none"}, "ab"),
        ({"problem": "dropped"}, "e"),
    ],
)
async def test_a_query(out, query, ids):
    assert await Api(OutputSource(out)).ids(**query) == ids


async def test_a_bad_query_names_its_field(out):
    api = Api(OutputSource(out))
    for name, value in [("order", "up"), ("version", 10**30), ("min_reward", "nan"), ("nothing", 1)]:
        assert name in (await api.get("groups", 400, **{name: value}))["error"]["message"]


def as_saved(out, form):
    if form == "parquet":
        return write(out.with_suffix(".parquet"), OUTCOMES)
    text = out.read_text()
    data = {
        "plain": text.encode(),
        "gzip": gzip.compress(text.encode()),
        "bom": text.encode("utf-8-sig"),
        "utf-16": text.encode("utf-16"),
        "crlf": text.replace("\n", "\r\n\r\n").encode(),
        "cr": text.replace("\n", "\r").encode(),
        "no last line end": text.rstrip().encode(),
    }
    out.write_bytes(data[form])
    return out


@pytest.mark.parametrize(
    "form", ["plain", "parquet", "gzip", "bom", "utf-16", "crlf", "cr", "no last line end"]
)
async def test_a_link_opens_in_a_new_viewer_in_any_form(out, form, row_by_row):
    path = as_saved(out, form)
    api = Api(OutputSource(path))
    overview = await api.whole("overview")
    assert (overview["totals"], overview["notices"]) == (Tally.of(OUTCOMES).metrics(), [])
    found = await Api(OutputSource(path)).get("group", **await api.place("b"))
    assert [(one["reward"], one["sequences"][0]["text"]) for one in found["samples"]] == [
        (2, "100%_sure"),
        (1, "long" * 9),
    ]
    assert [one["advantage"] for one in found["samples"]] == pytest.approx([0.7071, -0.7071], abs=1e-4)


@pytest.mark.parametrize("name", ["output-1.jsonl", "output-1.parquet"])
async def test_an_output_of_the_first_release(name):
    api = Api(OutputSource(FIXTURES / name))
    page = await api.whole("groups")
    assert page["rows"]
    assert page["notices"] == []
    for row in page["rows"]:
        assert (await api.get("group", key=row["key"], id=row["id"]))["id"] == row["id"]


async def test_a_file_that_grows_is_torn_and_is_replaced(tmp_path, out):
    whole = out.read_bytes()
    out.write_bytes(b"")
    api = Api(OutputSource(out))
    assert await api.ids() == ""

    out.write_bytes(whole[: whole.index(b"Why?")])
    page = await api.whole("groups")
    assert (page["total"], page["notices"]) == (
        2,
        ["out.jsonl: line 3 is cut short. Its run is still writing, or was stopped."],
    )

    out.write_bytes(whole + b"oops\n[]\n")
    page = await api.whole("groups")
    assert (page["total"], page["notices"]) == (5, ["out.jsonl: line 6: it is not JSON. Rows left out: 2."])

    first = await api.place("a")
    out.unlink()
    assert "No such file" in (await api.whole("groups"))["notices"][0]
    append(out, OUTCOMES[::-1] * 2)
    assert await api.ids() == "edcba" * 2
    assert (await api.whole("overview"))["totals"] == Tally.of(OUTCOMES).metrics()
    assert "Its file has changed" in (await api.get("group", 404, **first))["error"]["message"]


async def test_a_parquet_output_is_followed_to_its_end(tmp_path):
    path = tmp_path / "out.parquet"
    partial = append(tmp_path / "out.parquet.partial", OUTCOMES[:2])
    api = Api(OutputSource(path))
    assert await api.ids() == "ab"
    partial.unlink()
    write(path, OUTCOMES)
    assert await api.ids() == "abcde"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"id": "1", "prompt": "Hello"}\n', "line 1: it is not an output row"),
        (b"prompt,answer\nHello,1\n", "it is not an output row"),
        (b"PAR1\x15 and no more", "cannot read"),
        (b"\x89PNG" + bytes(range(256)) * 20, "cannot read"),
        (bytes(range(256)) * 20, "line 1: it has bytes that are not text"),  # it starts as UTF-16 does
        (None, "No such file"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, data, message):
    if data:
        (tmp_path / "file").write_bytes(data)
    with pytest.raises(InvalidRequest, match=message):
        OutputSource(tmp_path / "file")
    with pytest.raises(InvalidRequest, match="not a training folder"):
        TrainingSource(tmp_path)


async def test_each_point_of_a_long_output_is_the_mean_of_its_rows(tmp_path):
    path = append(tmp_path / "out.jsonl", (group(str(row), sample("a", row)) for row in range(1, 451)))
    points = (await Api(OutputSource(path)).whole("overview"))["series"]["output"]
    assert (points[0]["start"], points[-1]["end"], len(points)) == (1, 450, 57)
    assert all(one["end"] + 1 == following["start"] for one, following in itertools.pairwise(points))
    assert all(point["values"]["reward"] == (point["start"] + point["end"]) / 2 for point in points)


async def test_odd_data_is_shown(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text(
        '{"id": "a", "prompt": "\\u0000 x", "prompt_ids": [], '
        '"meta": {"k": NaN}, "samples": [{"text": "\\ud83d"}]}\n'
    )
    api = Api(OutputSource(path))
    assert await api.ids(text="x") == "a"
    found = await api.get("group", **await api.place("a"))
    assert (found["columns"], found["samples"][0]["sequences"][0]["text"]) == ([["k", "NaN"]], "\ud83d")


async def test_tokens_get_their_text_from_the_model_of_the_output(tmp_path, tiny):
    tea = episode(AutoTokenizer.from_pretrained(tiny()))
    path = append(tmp_path / "out.jsonl", [tea, tea.model_copy(update={"id": "other", "tokenizer": "0"})])
    api = Api(OutputSource(path))
    place = await api.place("tea")
    assert "--tokenizer" in (await api.get("group", **place))["vocabulary_notice"]

    write_settings(settings_path(path), {"model": tiny()})
    tokens = await api.get("tokens", **place, sample=0, sequence=0)
    assert "".join(tokens["pieces"]) == "price é42It"
    assert tokens["references"] == {"reference": tea.samples[0].ref_logprobs}
    assert "".join((await api.get("tokens", **place, sample=0, sequence=1))["pieces"]) == "It"
    await api.get("tokens", 404, **place, sample=3, sequence=0)
    assert "another tokenizer" in (await api.get("group", **await api.place("other")))["vocabulary_notice"]


async def test_a_folder_joins_its_ranks_and_reads_only_the_steps_that_are_asked_for(tmp_path, row_by_row):
    ranks = steps.BatchSaver(tmp_path), steps.BatchSaver(tmp_path)
    for step in (1, 2, 3):
        ranks[0].save([group(f"{step}", sample("a", step))], staleness=0)
        ranks[1].save([group("x", *[sample("bb", 0)] * 3), OUTCOMES[3]], staleness=step)
    (tmp_path / "metrics.jsonl").write_text("the user's own\n")
    api = Api(TrainingSource(tmp_path))
    overview = await api.get("overview")
    values = [point["values"] for point in overview["series"]["training"]]
    assert [(one["reward"], one["staleness"]) for one in values] == [(0.25, 1), (0.5, 2), (0.75, 3)]
    assert [problem["text"] for problem in overview["problems"]] == ["In step 3, 33.3% of the jobs failed."]
    assert await api.ids(**overview["problems"][0]["filter"]) == "d"
    assert (await api.whole("groups", start=3))["indexed"] == 3

    for path in tmp_path.glob("rollouts/step-[23].*"):
        path.unlink()
    steps.RolloutWriter(tmp_path).write(2, [group("y")])
    assert await api.ids(sort="id") == "1dxy"
    await api.get("group", 404, key="../metrics.jsonl:0", id="a")


async def test_a_full_index_says_so_and_makes_room_for_other_steps(tmp_path, row_by_row, monkeypatch):
    monkeypatch.setattr(training, "_MAX_INDEX_BYTES", 250_000)
    saver = steps.BatchSaver(tmp_path)
    api = Api(TrainingSource(tmp_path))
    for step in range(1, 7):
        saver.save([group(str(step), prompt="a" * 90_000)], staleness=0)
        assert len((await api.get("overview"))["series"]["training"]) == step
    page = await api.whole("groups")
    assert [row["id"] for row in page["rows"]] == ["6", "5", "4"]
    assert "only steps 6 to a part of 4" in page["notices"][0]
    assert await api.ids(end=2) == "12"
    assert await api.ids(start=5) == "56"


async def test_a_slow_look_at_many_files_takes_no_time_from_reading(tmp_path, monkeypatch):
    saver = steps.BatchSaver(tmp_path)
    for id in "abc":
        saver.save([group(id)], staleness=0)
    step_files = steps.step_files
    monkeypatch.setattr(
        steps, "step_files", lambda path: time.sleep(training.READ_SECONDS) or step_files(path)
    )
    assert (await Api(TrainingSource(tmp_path)).get("groups"))["total"] == 3


async def test_the_search_covers_branches(tmp_path):
    path = append(tmp_path / "out.jsonl", [group("a", sample("first", branches=[sample("second")]))])
    assert await Api(OutputSource(path)).ids(text="second") == "a"


async def test_a_long_history_has_few_points_with_exact_means(url, run):
    def interval(number):
        tally = Tally.of([group("a", *[sample("a", number % 2)] * (1 + 2 * (number % 2)))])
        figures = {"tokens": 70, "staleness": number % 3, "tallies": {"trainer": tally}}
        return history.Interval(start=10 * number, **figures).model_dump_json()

    async with Connection(url, run) as connection:
        numbers = [*range(2, 600), *range(660, 668)]
        await connection.redis.rpush(f"{connection.prefix}history:figures", *map(interval, numbers))
        series = (await Api(LiveSource(connection)).get("overview"))["series"]
    assert [point["values"]["reward"] for point in series["trainer"]] == [0.75] * 102
    assert (series["trainer"][1]["start"], series["trainer"][1]["end"]) == (60, 119)
    assert [point["values"]["tokens_per_second"] for point in series["run"]] == [7] * 100 + [0, 0, 7, 7, 0, 0]
    assert series["run"][1]["values"]["staleness"] == 2


async def test_a_dead_letter_that_takes_the_place_of_another_is_listed_and_opens(url, run):
    async with Connection(url, run) as connection:
        api = Api(LiveSource(connection))
        for number, id in enumerate("ab", 1):
            await connection.redis.delete(f"{connection.prefix}dead")
            letter = {"stream": "stage:reward", "id": id, "reply": "results", "message": "5 died"}
            await connection.redis.xadd(
                f"{connection.prefix}dead", letter | {"route": "", "body": ""}, f"{number}-0"
            )
            assert (await api.ids(problem="failed", series="trainer")).endswith(id)
        assert "5 died" in str(await Api(LiveSource(connection)).get("group", **await api.place("b")))


async def test_a_link_to_a_lost_group_is_answered_while_workers_outrun_the_viewer(url, run, monkeypatch):
    async def endless(connection, *, after, count):
        first = int(after.partition("-")[0]) + 1
        assert first < 1000
        return {f"{first + i}-0": history.KeptJob("trainer", "a", b"", "stale", "") for i in range(count)}

    monkeypatch.setattr(history, "read_jobs", endless)
    monkeypatch.setattr(live, "READ_SECONDS", -1)
    async with Connection(url, run) as connection:
        api = Api(LiveSource(connection))
        await api.get("group", 404, key="40-1", id="a")
        await api.get("group", key="99-0", id="a")


async def test_a_training_folder_of_the_first_release_has_its_charts(tmp_path):
    shutil.copy(FIXTURES / "train-1/metrics.jsonl", tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "rew')
    overview = await Api(TrainingSource(tmp_path)).get("overview")
    [point] = overview["series"]["training"]
    assert point["values"].keys() >= {"reward", "kl", "staleness", "tokens_per_second"}
    assert overview["notices"] == []


async def test_reading_a_live_run_writes_nothing_and_takes_nothing_from_the_trainer(server, monkeypatch):
    monkeypatch.setattr(live, "_MAX_COPIES", 20)
    async with Pipeline(server.url) as pipe, serving(server.url, "default", *stubs()):
        for number in range(25):
            await pipe.submit("a", Sampling(max_tokens=2), id=f"{number:02}")
        await pipe.submit("a", completions=["b"], id="waits", stages=["reward"])
        await until(lambda: server.client.xlen("rollstream:{default}:reply:results") == 25)
        await pipe.generate("a", Sampling(max_tokens=9), id="z")

    connection = Connection(server.url, "default", outage_timeout=0)
    changes = server.client.info("persistence")["rdb_changes_since_last_save"]
    api = Api(LiveSource(connection))
    overview = await api.get("overview")
    assert overview["status"]["stages"]["reward"]["backlog"] == 1
    assert overview["series"]["clients"][0]["values"]["length"] == 9
    assert (await api.whole("groups"))["total"] == 20
    assert (await api.get("group", **await api.place("z")))["prompt"] == "a"
    assert server.client.info("persistence")["rdb_changes_since_last_save"] == changes
    async with Pipeline(server.url) as pipe:
        assert len((await anext(pipe.results(groups=25))).groups) == 25

    server.kill()
    assert "Redis" in (await api.get("overview", 503))["error"]["message"]
    await connection.close()


@pytest.mark.parametrize(
    ("key", "path", "headers", "status"),
    [
        (None, "/api/about", {"host": "127.0.0.1:9", "sec-fetch-site": "same-origin"}, 200),
        (None, "/api/about", {"host": "[::1]:9"}, 200),
        (None, "/api/about", {"host": "rebound.example", "sec-fetch-site": "same-origin"}, 403),
        (None, "/api/about", {"origin": "http://other.example"}, 403),
        (None, "/api/about", {"sec-fetch-site": "same-site"}, 403),
        (None, "/api/about", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 403),
        (None, "/", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 200),
        (None, "/", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"}, 403),
        ("k", "/", {"host": "node7"}, 200),
        ("k", "/api/about", {}, 401),
        ("k", "/api/about", {"host": "node7/x?"}, 401),
        ("k", "/api/about", {"authorization": "Bearer x"}, 401),
        ("k", "/api/about", {"authorization": "Bearer k", "host": "node7"}, 200),
        ("k", "/api/about", {"authorization": "Bearer k", "origin": "http://other.example"}, 403),
    ],
)
async def test_who_may_read(out, key, path, headers, status):
    response = await Api(OutputSource(out), key=key).http.get(path, headers=headers)
    assert response.status_code == status
    assert "default-src 'none'" in response.headers["content-security-policy"]


class Unchanged(Scripted):
    stage = "reward"

    async def handle(self, job, context):
        return job


@pytest.mark.parametrize("kind", ["out.parquet", "training", "live"])
async def test_images_are_served_by_their_hash(kind, tmp_path, fake_url, run):
    jpeg, tiff = plain_image("red", format="JPEG"), plain_image("blue", format="TIFF")
    pictured = with_images("a", jpeg, tiff)
    async with Connection(fake_url, run) as connection:
        if kind == "live":
            api = Api(LiveSource(connection))
            async with serving(fake_url, run, Unchanged()), Pipeline(fake_url, run) as pipe:
                await pipe.rescore(pictured, ["reward"])
                while not await api.ids():
                    await asyncio.sleep(0.02)
        elif kind == "training":
            steps.BatchSaver(tmp_path).save([pictured], staleness=0)
            api = Api(TrainingSource(tmp_path))
        else:
            api = Api(OutputSource(write(tmp_path / kind, [pictured])))
        [row] = (await api.whole("groups"))["rows"]
        assert (row["prompt"], row["images"]) == ("Which colour?", 2)

        async def image(hash):
            return await api.http.get("/api/image", params={"key": row["key"], "hash": hash})

        same, converted = [await image(image_hash(file)) for file in (jpeg, tiff)]
        assert (same.headers["content-type"], same.content) == ("image/jpeg", jpeg)
        assert converted.headers["content-type"] == "image/png"
        assert decode_image(converted.content).getpixel((0, 0)) == (0, 0, 255)
        assert "image" in (await image("0" * 64)).json()["error"]["message"]
        assert (await image("../out.parquet")).status_code == 400


async def test_a_file_that_is_no_picture_is_not_served(tmp_path):
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>'
    api = Api(OutputSource(write(tmp_path / "out.jsonl", [with_images("a", svg, svg)])))
    refusal = await api.get("image", 500, key="", hash=image_hash(svg))
    assert "not an image" in refusal["error"]["message"]
