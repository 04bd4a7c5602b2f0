"""A judge or a tool service on loopback that can be down or limit its rate, and users' code that calls it."""

import asyncio
import os
import time
import urllib.request
from collections import Counter


class Service:
    """Answers any HTTP request with 200, unless it `is_down` or has had `rate` requests in this second."""

    def __init__(self):
        self.is_down = False
        self.rate = None
        self.answers = Counter()
        self._by_second = Counter()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _answer(self, reader, writer):
        second = int(time.monotonic())
        self._by_second[second] += 1
        is_limited = self.rate and self._by_second[second] > self.rate
        status = "reset" if self.is_down else 429 if is_limited else 200
        self.answers[status] += 1
        try:
            await reader.readuntil(b"\r\n\r\n")
            if status != "reset":
                writer.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
        except (OSError, EOFError):
            pass  # its caller was killed
        finally:
            writer.close()


_OPENER = urllib.request.OpenerDirector()  # with no proxy, and without loading certificates for HTTPS
for handler in ("HTTPHandler", "HTTPErrorProcessor", "HTTPDefaultErrorHandler"):
    _OPENER.add_handler(getattr(urllib.request, handler)())


def call(url):
    _OPENER.open(url).close()


def judge(completions, url):
    call(url[0])
    return list(map(len, completions))


async def judge_each(solution_str, extra_info):
    await asyncio.to_thread(call, extra_info["url"])
    return len(solution_str)


def judge_that_hides_outages(completions, url):
    try:
        return judge(completions, url)
    except OSError:
        pass
    raise KeyError("choices")


def judge_with_key(completions):
    """Only a long completion reaches the judge."""
    return [len(text) > 1 and len(os.environ["JUDGE_KEY"]) for text in completions]


class Shop:
    """An environment whose reward needs the service."""

    def reset(self, url, **_):
        self.url = url

    def get_reward(self):
        call(self.url)
        return 1
