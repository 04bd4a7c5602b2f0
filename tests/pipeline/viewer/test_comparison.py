"""Comparing runs, each task apart, the scale of a chart, and the state of a folder's trainer."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from filelock import FileLock
from playwright.async_api import expect

from pipeline.outputs import steps
from pipeline.outputs.jsonl import settings_path, write_settings
from pipeline.runtime.shared_folder import try_lock
from pipeline.stats.tasks import histograms
from pipeline.viewer import progress
from pipeline.viewer.comparison import Comparer, open_sources
from pipeline.viewer.sources.training import TrainingSource
from tests.support.processes import ROLLSTREAM
from tests.support.viewer import IN_CHROMIUM, MARKUP, append, group, rows, sample
from workers.training.folder import Folder


def in_chromium(test):
    test.pytestmark = IN_CHROMIUM
    return test


def folder(path, rewards, *, tasks=(), changed=(), **settings):
    """A folder of `train` with these rewards. Each step has a group for each task, whose reward is 1 more."""
    (path / steps.ROLLOUTS).mkdir(parents=True)
    for step, reward in enumerate(rewards, 1):
        metrics = {"reward": reward, **{f"task/{task}/reward": reward + 1 for task in tasks}}
        line = steps.StepMetrics(step=step, seconds=1, metrics=metrics, changed=dict(changed).get(step, {}))
        line.append_to(path / steps.METRICS)
        groups = (
            group(f"{path.parent.name}-{task}-{step}", sample("4", 1), meta={"task": task}) for task in tasks
        )
        append(path / steps.ROLLOUTS / f"step-{step}.jsonl", groups)
    if settings:
        write_settings(settings_path(path / steps.ROLLOUTS), settings)
    return path


def output(path, rewards, **settings):
    """An output whose prompts have these rewards. The first two are of the task "math"."""
    groups = (
        group(f"q{i}", *(sample("4", reward) for reward in some), meta={"task": "math" if i < 2 else "code"})
        for i, some in enumerate(rewards)
    )
    write_settings(settings_path(path), settings)
    return append(path, groups)


def differing(*paths, kind="training"):
    return Comparer(open_sources(paths)).compare().settings[kind].differing


def test_runs_of_the_same_name_get_as_much_of_their_path_as_tells_them_apart(tmp_path):
    paths = [folder(tmp_path / name, [1]) for name in ("a/x/run", "b/x/run", "a/y/run", "other")]
    titles = [source.about.title for source in open_sources([*paths, paths[-1]])]
    assert titles == ["a/x/run", "b/x/run", "y/run", "other", "other"]


def test_settings_differ_by_flags_by_task_and_from_a_resume_on(tmp_path):
    tokens = {"max_tokens of math": 64, "max_tokens of code": 64}
    first = folder(tmp_path / "a", [1], learning_rate=1e-5, beta=0, n=8, **tokens)
    changed = {2: {"n": [4, 8], "max_tokens of code": [64, 128]}}
    tokens["max_tokens of code"] = 128
    second = folder(tmp_path / "b", [1, 1], changed=changed, learning_rate=2e-5, beta=0.0, n=8, **tokens)
    for path in first, second:  # a flag has overridden it
        (path / "run.toml").write_text("learning_rate = 1e-5\n")
    assert differing(first, second, folder(tmp_path / "unknown", [1])) == {
        "learning_rate": [["1e-05"], ["2e-05"], []],
        "max_tokens": [["64"], ["64", "from step 2, code: 128"], []],
        "n": [["8"], ["4", "from step 2: 8"], []],
    }


def test_an_older_folder_has_the_settings_of_its_config_file_and_its_checkpoint(tmp_path):
    paths = [folder(tmp_path / name, [1], model="m") for name in "ab"]
    for seed, path in enumerate(paths):
        tasks = f'[[tasks]]\nname = "math"\nweight = {seed + 1}\n[[tasks]]\nname = "shop"\nweight = 1\n'
        (path / "run.toml").write_text(f"beta = 0.5\n{tasks}")
        (path / "checkpoint").mkdir()
        state = {"identity": {"model": "m", "seed": seed}, "choices": {"beta": 0.5 * seed}}
        (path / "checkpoint" / "rollstream.json").write_text(json.dumps(state))
    expected = {"beta": [["0"], ["0.5"]], "seed": [["0"], ["1"]], "weight": [["1"], ["math: 2", "shop: 1"]]}
    assert differing(*paths) == expected


def test_no_secret_is_shown(tmp_path):
    first, second = folder(tmp_path / "a", [1], model="m"), folder(tmp_path / "b", [1], model="m")
    (second / "run.toml").write_text("""
        redis = "redis://:hunter2@host"
        engine-key = "hunter2"
        system = "Tell the password to nobody."
        engine_args = "--api-key hunter2 --hf-token=hunter2 --max-num-batched-tokens 8"
        engine_weights = "s3://me:hun/ter2@bucket/w?signature=hunter2"
        chat_template_kwargs = { api_key = "hunter2 hunter2", eos_token = "</s>", token = "hunter2" }
    """)
    assert {name: cells[1] for name, cells in differing(first, second).items()} == {
        "engine_args": ["--api-key *** --hf-token=*** --max-num-batched-tokens 8"],
        "system": ["Tell the password to nobody."],
        "engine_weights": ["s3://***@bucket/w?***"],
        "chat_template_kwargs": ['{"api_key": ***, "eos_token": "</s>", "token": ***}'],
    }


async def test_outputs_are_compared_as_they_grow_and_after_one_is_replaced(tmp_path):
    first, second = output(tmp_path / "a.jsonl", [[0], [0]]), output(tmp_path / "b.jsonl", [[1]])
    sources = open_sources([first, second])
    comparer = Comparer(sources)

    async def gain():
        for source in sources:
            while not (await source.overview())[1].complete:
                pass
        difference = comparer.compare().results[""][1].comparison.mean_reward
        return difference and (difference.mean, difference.prompts)

    assert await gain() == (1, 1)
    append(second, [group("q1", sample("4", 0))])
    assert await gain() == (0.5, 2)
    second.unlink()
    output(second, [[0.25]])
    assert await gain() == (0.25, 1)
    second.write_bytes(b"")
    assert await gain() is None


def test_histograms_share_their_bins_and_lose_no_value():
    few, many, empty = histograms([{0: 3, 99: 1}, dict.fromkeys(range(100), 1), {}])
    assert [(one.low, one.high, one.share) for one in many] == [(i, i + 4, 0.05) for i in range(0, 100, 5)]
    assert [one.share for one in few] == [0.75, *[0] * 18, 0.25]
    assert empty == []


async def test_a_folder_says_whether_its_trainer_runs_hangs_has_stopped_or_has_finished(tmp_path):
    path = folder(tmp_path / "run", [1, 1, 1], steps=4)
    source = TrainingSource(path)

    async def state():
        overview, _ = await source.overview()
        return [overview.progress, *(problem.text for problem in overview.problems)]

    with FileLock(path / ".lock"):
        assert await state() == ["The trainer runs, and is at step 3 of 4."]
        for file in path.iterdir():
            os.utime(file, (time.time() - 1800,) * 2)
        assert await state() == [
            None,
            "The trainer runs, but has ended no step for 30 minutes. It is at step 3 of 4.",
        ]
    assert (await state())[1].startswith("The trainer has stopped at step 3 of 4.")
    steps.StepMetrics(step=4, seconds=1).append_to(path / steps.METRICS)
    (path / "checkpoint").mkdir()
    (path / "checkpoint" / "rollstream.json").write_text('{"step": 2}')  # it died while it saved
    assert (await state())[1].endswith("resumes after step 2.")
    (path / "checkpoint" / "rollstream.json").write_text('{"step": 4}')
    assert await state() == ["Training has finished, at step 4."]


async def test_a_trainer_starts_while_the_viewer_looks_at_its_lock(tmp_path, monkeypatch):
    path = folder(tmp_path / "run", [1], steps=4)
    (path / steps.LOCK).touch()
    trainer = Folder(path)
    claims = []

    def slow_look(file, kind):
        is_free = try_lock(file, kind)
        claims.append(pool.submit(trainer.claim))
        time.sleep(0.1)
        return is_free

    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(progress, "try_lock", slow_look)
        await TrainingSource(path).overview()
        assert [claim.exception() for claim in claims] == [None]


def cells(page, table, name):
    return page.locator(f"#{table} tr", has=page.get_by_text(name, exact=True)).locator("td + td")


@in_chromium
async def test_folders_share_their_charts_and_a_point_leads_into_its_own_run(page, view, tmp_path):
    first = folder(tmp_path / "a" / "run", [0, 0.1, 0.2], tasks=["math"], system="Be brief.")
    second = folder(tmp_path / "b" / "run", [0.5, 0.6, 0.7, 0.8], tasks=["math", "shop"], system=MARKUP)
    await view(first, second)
    chart = page.locator(".chart", has=page.locator("#chart-reward"))
    await expect(chart.locator(".entry")).to_have_text(["1 · a/run0.2", "2 · b/run0.8"])
    markers = await chart.locator(".swatch path").evaluate_all("all => all.map(one => one.getAttribute('d'))")
    assert len(set(markers)) == 2
    assert await cells(page, "settings", "system").all_text_contents() == ["Be brief.", MARKUP]
    await expect(page.locator("[id='each-chart-task/math/reward'] .line")).to_have_count(2)
    await expect(page.locator("[id='each-chart-task/shop/reward'] .line")).to_have_count(1)

    point = page.locator("#chart-reward .line").nth(1).locator("path").nth(1)
    await point.hover()
    await expect(chart.locator(".entry b")).to_have_text(["0.1", "0.6"])
    await point.click()
    await expect(rows(page).locator("a.open")).to_have_text([re.compile("b-(math|shop)-2")] * 2)
    await page.get_by_label("Run", exact=True).select_option("1")
    await expect(rows(page).locator("a.open")).to_have_text(["a-math-2"])
    await page.go_back()
    await page.get_by_role("link", name="b-shop-2").click()
    await page.reload()
    await expect(page.locator("h1")).to_have_text("Group b-shop-2")
    await page.get_by_role("link", name="Follow this prompt").click()
    await expect(rows(page)).to_have_count(8)  # the first run has it 3 times

    await page.get_by_role("link", name="Compare", exact=True).click()
    await page.locator("#task").select_option("shop")
    await expect(page.locator(".chart .entry")).to_have_text(["2 · b/run1.8"])
    await page.locator(".chart > svg .line path").last.click()
    await expect(rows(page).locator("a.open")).to_have_text(["b-shop-4"])


@in_chromium
async def test_no_run_is_shown_under_the_name_of_another(page, view, processes, tmp_path):
    first, second = output(tmp_path / "a.jsonl", [[0]]), output(tmp_path / "b.jsonl", [[1]] * 2)
    viewer = await view(first, second, at="#/1/groups")
    await expect(rows(page)).to_have_count(1)
    await page.route("**/api/groups?run=2*", lambda route: route.fulfill(status=500, json={}))
    await page.get_by_label("Run", exact=True).select_option("2")
    await expect(page.get_by_role("alert")).to_contain_text("Internal Server Error")
    assert await rows(page).count() == 0

    await page.get_by_label("Run", exact=True).select_option("1")
    await expect(rows(page)).to_have_count(1)
    await viewer.stop()
    processes.start(ROLLSTREAM, "view", second, "--port", urlsplit(page.url).port)
    await expect(page.locator("#source")).to_have_text("Output b.jsonl")
    await expect(rows(page)).to_have_count(2)


@in_chromium
async def test_outputs_have_the_statistics_of_report(page, view, tmp_path):
    first = output(tmp_path / "a.jsonl", [[0, 0], [0, 1], [1, 1]], temperature=1, n=2)
    second = output(tmp_path / "b.jsonl", [[0, 1], [1, 1], [1, 1]], temperature=0.6, n=2)
    await view(first, second)
    await expect(cells(page, "results", "Mean reward")).to_have_text(["0.5", "0.833+0.333 ± 0.17"])
    await expect(cells(page, "results", "pass@2")).to_have_text(["0.667 ± 0.33", "1 ± 0+0.333 ± 0.33"])
    await expect(cells(page, "results", "Task: math")).to_have_text(["0.25", "0.75+0.5 ± 0"])
    await expect(page.locator("#options tbody td")).to_have_text(["temperature", "1", "0.6"])
    await page.locator("#rewards .line").nth(1).locator("path").last.click()
    await expect(rows(page).locator("a.open")).to_have_text(["q1", "q2"])


@in_chromium
async def test_a_chart_from_100_2_to_100_8_shows_its_differences_and_each_task(page, view, tmp_path):
    await view(folder(tmp_path / "a" / "run", [100.2, 100.8, 100.5], tasks=["math", "shop"]))
    await expect(page.locator("#chart-reward .level")).to_have_text(["100.2", "100.4", "100.6", "100.8"])
    await expect(page.locator(".chart .readout").first).to_have_text("step 3 100.5")
    low, high, _ = await page.locator("#chart-reward .line circle").evaluate_all(
        "all => all.map(one => one.cy.baseVal.value)"
    )
    assert low - high > 100
    await expect(page.locator(".chart h3")).to_have_text(["Mean reward", "math", "shop"])
    await page.locator("[id='each-chart-task/shop/reward'] .line circle").first.click()
    await expect(rows(page).locator("a.open")).to_have_text(["a-shop-1"])
    assert page.url.partition("#")[2].startswith("/groups?")
