"""Headless Chromium, started once for each test process. A test that uses it has the marks `IN_CHROMIUM`."""

import shutil
import socket

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from pipeline.runtime.child import free_port
from tests.support.processes import ROLLSTREAM, until

expect.set_options(timeout=30_000)

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    program = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, request):
    """A page whose scripts must not fail, break its policy, or ask any other host.

    An indirect parameter gives more options of `Browser.new_page`, such as `{"has_touch": True}`.
    """
    options = {"viewport": {"width": 1300, "height": 900}, **getattr(request, "param", {})}
    page = await browser.new_page(**options)
    errors, urls = [], []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    await page.close()
    assert errors == []
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture
def view(page, processes):
    """Starts `rollstream view`, opens its page `at` a fragment like "#/groups", and returns the process."""

    async def start(*arguments, at=""):
        port = free_port()
        child = processes.start(ROLLSTREAM, "view", *arguments, "--port", port)

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        await until(is_listening)
        await page.goto(f"http://127.0.0.1:{port}/{at}")
        return child

    return start
