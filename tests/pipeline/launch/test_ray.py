"""`--ray`, on a real cluster in namespaces of its own: it reaches no other host, and leaves nothing."""

import asyncio
import fcntl
import json
import os
import secrets
import socket
import struct
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pipeline import InvalidRequest, WorkerError
from pipeline.client.admin import run_status
from pipeline.launch.launcher import open_launcher
from pipeline.launch.plan import Process
from pipeline.runtime.child import Child, python
from pipeline.streams.transport.connection import Connection
from tests.support.processes import ROLLSTREAM, Server, server_program, until

pytestmark = pytest.mark.slow

# A tiny model soon learns a high first token. The file `hold` pauses the run.
REWARD = """
import os, time
def first_id(completion_ids):
    while os.path.exists("hold"):
        time.sleep(0.1)
    return [ids[0] / 300 for ids in completion_ids]
"""


def test_a_bad_address_is_refused():
    for address in "ray://127.0.0.1:10001", "http://127.0.0.1:8265", "head":
        with pytest.raises(InvalidRequest, match="HOST:PORT"), open_launcher(address):
            pass
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(WorkerError, match="cannot join"):
            open_launcher(f"127.0.0.1:{closed.getsockname()[1]}").__enter__()


def test_another_machine_is_not_given_a_local_redis():
    cluster = open_launcher("auto")
    cluster.address, cluster._nodes = "head", {"far": SimpleNamespace(name="far", address="other")}
    for url in "redis://localhost", "redis://:secret@127.0.0.1:6379/0", "unix:///run/redis":
        with pytest.raises(InvalidRequest, match="far cannot reach"):
            cluster.start(Process("far", [], variables={"ROLLSTREAM_REDIS": url}))


@pytest.mark.timeout(600)
def test_train_learns_while_a_node_is_replaced(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"prompt": "p{i}"}}\n' for i in range(20)))
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "pipeline.py").write_text("raise ImportError('a file of the user')")
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.getuid() else []
    with tempfile.TemporaryDirectory() as scratch:  # short enough for Ray's sockets
        variables = {
            "PYTHONPATH": str(Path(__file__).parents[3]),
            "TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, Ray then looks for no outer address
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "ROLLSTREAM_MODEL": tiny(),
        }
        command = [*unshare, *python(__name__)]
        subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, timeout=580)

    lines = [json.loads(line) for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()]
    assert sorted(number for line in lines for number in line["trained"]) == list(range(40))
    assert max(line["logprob_gap"] for line in lines) < 1e-3
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.2


def launched(word=""):
    """Return the workers and ranks that Ray's actors run, if their command has this word."""
    found = []
    time.sleep(0.3)  # callers poll, and a scan is costly
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if " -m workers" in command and word in command and process.parent().name().startswith("ray::"):
                found.append(process)
    return found


async def train_and_replace_a_node(cluster):
    flags = "--steps=20", "--groups=2", "-n", "16", "--max-tokens=3", "--learning-rate=1e-3", "--beta=0"
    flags += "--reward=reward.py:first_id", "--reward-timeout=280", "--lease=5", "--out=out"
    log, hold = Path("train.log"), Path("hold")
    with log.open("w") as output:
        train = Child([ROLLSTREAM, "train", "in.jsonl", f"--ray={cluster.address}", *flags], output=output)

    async def until_logged(words):
        await until(lambda: words in log.read_text() or train.status is not None, 120)
        assert words in log.read_text(), log.read_text()

    await until_logged("step 2/20")
    [rank], before = launched("workers.training"), launched("generate")
    assert len(before) == 2
    url = before[0].environ()["ROLLSTREAM_REDIS"]
    password = url.partition("://:")[2].partition("@")[0]
    assert not any(
        password in " ".join(one.info["cmdline"] or []) for one in psutil.process_iter(["cmdline"])
    )

    rank_raylets = {parent.pid for parent in rank.parents()}
    [node] = (
        one for one in cluster.worker_nodes if one.all_processes["raylet"][0].process.pid not in rank_raylets
    )
    cluster.remove_node(node, allow_graceful=False)
    await until_logged("step 6/20")
    hold.touch()
    await until_logged("the generate worker waits for a Ray node")
    assert len(launched("generate")) == 1

    cluster.add_node()
    [new] = await until(lambda: set(launched("generate")) - set(before), 120)

    async def new_worker():
        await asyncio.sleep(0.5)
        async with Connection(url, "default") as connection:
            return [one for one in (await run_status(connection)).workers if one.pid == new.pid]

    await until(new_worker, 120)
    hold.unlink()
    while not any(one.tokens for one in await new_worker()):
        assert train.status is None
    processes = launched()
    assert await train.wait() == 0, (train.status, log.read_text())
    assert "to read it" in log.read_text()  # the rank's last line
    await until(lambda: not any(map(is_alive, processes)))
    logs = [
        log,
        *(path for path in Path(os.environ["TMPDIR"]).glob("ray/session_2*/logs/**/*") if path.is_file()),
    ]
    assert len(logs) > 10
    assert not any(password.encode() in path.read_bytes() for path in logs)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


async def kill_up(cluster):
    """Its workers go to the only node with GPUs, which are made up."""
    cluster.add_node(num_gpus=2)
    with Server(server_program(), Path("redis")) as server:
        up = Child([ROLLSTREAM, "up", "--ray=auto", "--engine=stub", f"--redis={server.url}"])
        await until(lambda: len(launched()) == 2 or up.status is not None, 120)
        processes = launched()
        assert [one.environ()["CUDA_VISIBLE_DEVICES"] for one in processes] == ["0,1"] * 2
        up.kill()
        await until(lambda: not any(map(is_alive, processes)))


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    with socket.socket() as control:  # `ip link set lo up`
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    cluster.add_node()
    cluster.add_node()
    asyncio.run(train_and_replace_a_node(cluster))
    asyncio.run(kill_up(cluster))
