"""The page of a live run in Chromium: it says what `status` says, and never passes off old news as new."""

import os
import re
import shlex
import signal

import pytest
from playwright.async_api import expect

from pipeline import InvalidRequest, Pipeline, Sample
from pipeline.client.admin import run_status
from pipeline.protocol.status import TrainerInfo, WorkerInfo
from pipeline.streams.history import Interval
from pipeline.streams.queue_consumer import QueueConsumer, take_paced
from pipeline.streams.transport.connection import Connection
from tests.support.processes import ROLLSTREAM, until
from tests.support.serving import Scripted, serving
from tests.support.viewer import IN_CHROMIUM

pytestmark = IN_CHROMIUM

GREEN = "rgb(20, 113, 63)"


async def consumer(connection, stream, info, *, lease=600, jobs=0):
    """Join a stream as a worker or a trainer that reports `info`, and take some jobs."""
    joined = QueueConsumer(connection, stream, lease)
    if jobs:
        await take_paced(joined, jobs, version=0)
    await joined.renew(info)
    return joined


async def eventually(page, check):
    """Move the page's clock on, two seconds at a time, until `check` gives a true value."""

    async def a_little_later():
        await page.clock.fast_forward(2000)
        return await check()

    await until(a_little_later)


@pytest.mark.expect_log("failed", "no live")
async def test_a_run_that_stands_still_is_shown_as_status_diagnoses_it(page, view, server):
    async def shows(kind):
        async def diagnosed():
            return [one for one in (await run_status(connection)).diagnosis if one.kind == kind]

        [problem] = await until(diagnosed)
        await page.reload()
        banner = page.locator(f".problem[id^={kind}]")
        await expect(banner.locator("p")).to_have_text(
            re.compile(re.sub(r"\d+", r"\\d+", re.escape(problem.text)))
        )
        await expect(banner.locator("code")).to_have_text(problem.command)
        await expect(page.locator(".banner.good")).to_have_count(0)

    await view("--redis", server.url)
    async with Connection(server.url, "default") as connection, Pipeline(server.url) as pipe:
        async with serving(server.url, "default", Scripted(), history_mib=0):
            await pipe.submit([1])
            await until(lambda: server.client.xlen("rollstream:{default}:reply:results"))
            trainer = await consumer(connection, "reply:results", TrainerInfo(busy_seconds=3600))
            await shows("trainer_stalled")

            server.client.zadd("rollstream:{default}:leases:reply:results", {trainer.name: 1})
            await shows("trainer_gone")

        await pipe.submit([1])
        hung = await consumer(connection, "stage:generate", WorkerInfo(still_seconds=300), jobs=1)
        await shows("stalled")
        await expect(page.locator("#workers")).to_contain_text("no progressfor 5 min")
        await hung.leave()

        async with serving(server.url, "default", Failing(), history_mib=0):
            for _ in range(8):
                await pipe.submit([1], meta={"refuse": True})
            await shows("jobs_failing")

        server.client.config_set("maxmemory", 1)
        await shows("redis_full")


@pytest.mark.expect_log("no live")
async def test_the_advised_command_is_copied_and_works(page, view, processes, real_url, run):
    async with Pipeline(real_url, run) as pipe, Connection(real_url, run) as connection:
        worker = QueueConsumer(connection, "stage:generate", 600)
        await worker.register(WorkerInfo(flags=["--engine=stub"]), [])
        await worker.leave()
        await pipe.submit([1], id="waits")
        await view("--redis", real_url, "--run", run)
        await page.context.grant_permissions(["clipboard-read"])
        await page.locator("#no_worker-generate").get_by_role("button", name="Copy").click()
        program, *arguments = shlex.split(await page.evaluate("navigator.clipboard.readText()"))
        assert program == "rollstream"
        processes.start(ROLLSTREAM, *arguments)
        assert [group.id for group in (await anext(pipe.results(groups=1))).groups] == ["waits"]


@pytest.mark.expect_log("no live")
async def test_a_trainer_that_mostly_waits_is_not_the_bottleneck(page, view, real_url, run):
    async with Pipeline(real_url, run) as pipe, Connection(real_url, run) as connection:
        seconds, _ = await connection.redis.time()
        stream = f"{connection.prefix}stage:generate"
        await connection.redis.xadd(
            stream, {"id": "old", "reply": "results", "body": ""}, f"{seconds - 600}000-0"
        )
        await pipe.submit([1])
        await consumer(connection, "stage:generate", WorkerInfo(job_seconds=9, jobs_per_second=1))
        await consumer(connection, "reply:results", TrainerInfo(wait_share=0.9, waiting_seconds=3))
        await view("--redis", real_url, "--run", run)
        await expect(page.locator(".bottleneck")).to_have_id("stage-generate")
        await expect(page.locator(".bottleneck")).to_contain_text("oldest job10 min")
        await expect(page.locator("#stage-trainer")).to_contain_text("90% of the time")


async def test_a_page_without_answers_says_its_age_and_recovers(page, view, real_url, run):
    alert, health = page.get_by_role("alert"), page.locator("#workers .badge")

    async def ages():
        await expect(health).to_have_css("color", GREEN)
        await eventually(page, alert.text_content)
        await page.clock.fast_forward("05:00")
        await eventually(page, alert.get_by_text(re.compile("This page is [5-9] min old")).count)
        await expect(health).not_to_have_css("color", GREEN)

    async def recovers():
        await eventually(page, page.locator("#alert:empty").count)

    await page.clock.install()
    async with serving(real_url, run, Scripted()):
        viewer = await view("--redis", real_url, "--run", run)
        await expect(health).to_have_text("healthy")
        os.kill(viewer.pid, signal.SIGSTOP)
        await ages()
        os.kill(viewer.pid, signal.SIGCONT)
        await recovers()

        for fault in (lambda route: route.abort("connectionrefused"), lambda route: None):
            await page.route("**/api/*", fault)
            await ages()
            await page.route("**/api/*", lambda route: route.continue_())  # a hung request stays hung
            await recovers()
        await expect(health).to_have_css("color", GREEN)


@pytest.mark.expect_log("no live")
async def test_selected_text_stays_selected_while_the_page_goes_on(page, view, real_url, run):
    async with Pipeline(real_url, run) as pipe:
        await page.clock.install()
        await view("--redis", real_url, "--run", run)
        card = page.locator("#stage-generate")
        await card.get_by_text("backlog").select_text()
        await pipe.submit([1])  # which also puts a banner above the card
        await eventually(page, card.filter(has_text="backlog1").count)
        assert await page.evaluate("String(getSelection())") == "backlog"

        await card.locator("dd").nth(1).select_text()
        for _ in range(11):
            await pipe.submit([1])
        await eventually(page, card.filter(has_text="backlog12").count)
        assert await page.evaluate("String(getSelection())") == "12"


async def test_five_silent_minutes_show_in_the_chart_and_in_the_workers_rows(page, view, real_url, run):
    async with Connection(real_url, run) as connection:
        now, _ = await connection.redis.time()
        starts = range(now // 10 * 10 - 400, now - 300, 10)
        busy = (Interval(start=start, tokens=5000).model_dump_json() for start in starts)
        await connection.redis.rpush(f"{connection.prefix}history:figures", *busy)
        for lease in (600, 30):  # the first one's lease still runs, and the second one's has ended
            info = WorkerInfo(tokens=9, tokens_per_second=500)
            worker = await consumer(connection, "stage:generate", info, lease=lease)
            expiry = 1000 * (now - 300 + lease)
            await connection.redis.zadd(f"{connection.prefix}leases:stage:generate", {worker.name: expiry})
    await view("--redis", real_url, "--run", run)
    await expect(page.locator(".chart:has(#chart-tokens_per_second) .readout b")).to_have_text("0")
    await expect(page.locator("#workers [data-title=Health]")).to_have_text(
        ["silentlast heard 5 min ago"] * 2
    )
    await expect(page.locator("#workers [data-title='Tokens/s']")).to_have_text(["\N{EN DASH}"] * 2)


class Failing(Scripted):
    """Gives large groups. As `meta` asks, it fails the job or all its episodes."""

    async def handle(self, job, context):
        if "refuse" in job.meta:
            raise InvalidRequest("refused")
        error = {"code": "agent_error", "message": "KeyError: 'tea'"}
        job.samples = [Sample(error=error)] * 2 if "crash" in job.meta else [Sample(text="x" * 2**20)]
        return job


@pytest.mark.expect_log("no live")
async def test_failures_among_large_groups_dead_letters_and_failed_episodes_are_listed(
    page, view, real_url, run
):
    async with Pipeline(real_url, run) as pipe, Connection(real_url, run) as connection:
        await pipe.submit("poison", id="dead")
        for _ in range(2):
            doomed = QueueConsumer(connection, "stage:generate", 600, max_attempts=1)
            for delivery in await take_paced(doomed, 1, version=0):
                await doomed.release(delivery, count_attempt=True)
            await doomed.leave()
        async with serving(real_url, run, Failing(slots=1), history_mib=4):
            await pipe.submit("tea?", id="crashed", meta={"crash": True})
            for number in range(25):
                await pipe.submit("a", id=str(number), meta={"refuse": True} if number % 5 == 0 else {})
            await until(lambda: has_ended(connection, 27))
    await view("--redis", real_url, "--run", run)
    failures = page.locator("#failures a")
    await expect(failures).to_have_count(7)
    assert set(await failures.all_text_contents()) == {"dead", "crashed", "0", "5", "10", "15", "20"}
    await failures.get_by_text("dead").click()
    await expect(page.locator("main")).to_contain_text("poison")


async def has_ended(connection, jobs):
    return (await run_status(connection)).results.waiting == jobs
