"""Redis deployments, and the faults that can be injected into each. A fault is a method named in `faults`."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress

import redis

from pipeline.runtime.child import free_port
from tests.support.processes import Server, until

_REPLICATION = "--repl-diskless-sync-delay", 0
_SLOW_LINK = 50_000


async def eventually(condition, seconds=60):
    """Wait until `condition()` is true. A Redis error counts as not yet."""

    def tolerant():
        with suppress(redis.RedisError):
            return condition()

    return await until(tolerant, seconds)


class Setup(AsyncExitStack):
    """A deployment. Entering it starts the servers, and sets `url` and `master`."""

    def __init__(self, program, folder):
        super().__init__()
        self.program = program
        self.folder = folder

    def server(self, name, *options, kind=Server):
        """Start a server that stops with the deployment."""
        return self.enter_context(kind(self.program, self.folder / name, *options))

    async def fill_memory(self):
        await eventually(lambda: self.master.client.config_set("maxmemory", 1))
        await asyncio.sleep(0.5)
        self.master.client.config_set("maxmemory", 0)

    async def cut_connections(self):
        await eventually(lambda: self.master.client.client_kill_filter(_type="normal") >= 0)


class Single(Setup):
    """One server, behind a proxy that can drop replies, or be slow."""

    faults = ("restart", "restart_empty", "fill_memory", "cut_connections", "drop_replies", "throttle")
    lose_data = ("restart_empty",)

    async def __aenter__(self):
        # With the default, Redis delays its writes while the disk is busy, and a restart can lose some.
        self.master = self.server("master", "--appendfsync", "no")
        self._to_drop = 0
        self._slow_until = 0
        proxy = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.callback(proxy.close)
        self.url = f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        return self

    async def restart(self):
        self.master.restart()

    async def restart_empty(self):
        self.master.restart(empty=True)

    async def drop_replies(self, count=12):
        """Drop the next replies and cut their connections. Redis has run those commands all the same."""
        self._to_drop = count

    async def throttle(self, seconds=4):
        """Limit each connection to `_SLOW_LINK` bytes a second each way, for a while from now."""
        self._slow_until = time.monotonic() + seconds

    async def _relay(self, reader, writer):
        """Proxy one client's connection to the master."""

        async def copy(source, sink, lossy):
            with suppress(OSError):
                while data := await source.read(1 << 18):
                    if lossy and self._to_drop and data not in (b"+OK\r\n", b"*-1\r\n"):
                        self._to_drop -= 1
                        break
                    while data and time.monotonic() < self._slow_until:
                        piece, data = data[:4096], data[4096:]
                        await asyncio.sleep(len(piece) / _SLOW_LINK)
                        sink.write(piece)
                        await sink.drain()
                    sink.write(data)
                    await sink.drain()
            sink.close()

        with suppress(OSError, asyncio.CancelledError):
            from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self.master.port)
            await asyncio.gather(copy(reader, to_redis, lossy=False), copy(from_redis, writer, lossy=True))
        writer.close()


class Replicated(Setup):
    """A master and a replica. Subclasses define `_replica_known`, `_promoted` and `_rejoin`."""

    faults = ("fail_over", "fail_over_lagging", "fill_memory", "cut_connections")
    lose_data = ("fail_over", "fail_over_lagging")

    async def fail_over(self):
        await self._wait_for_replica()
        await self._replace_master()

    async def fail_over_lagging(self):
        """Fail over to a replica that has missed the master's last second of writes."""
        await self._wait_for_replica()
        self.replica.client.config_set("masterauth", "wrong")
        self.replica.client.client_kill_filter(_type="master")
        await asyncio.sleep(1)
        ahead = self.master.client.info("replication")["master_repl_offset"]
        assert self.replica.client.info("replication")["master_repl_offset"] < ahead
        await self._replace_master()

    async def _wait_for_replica(self):
        def is_replicating(server):
            return server.client.info("replication").get("master_link_status") == "up"

        def linked():
            if is_replicating(self.master):  # on a busy machine, Sentinel may fail over by itself
                self.master, self.replica = self.replica, self.master
            return is_replicating(self.replica)

        await eventually(linked)
        await eventually(self._replica_known)

    async def _replace_master(self):
        """Kill the master, wait for the promotion, and restart the old master as the replica."""
        self.master.kill()
        self.replica.client.config_set("masterauth", "")
        await eventually(self._promoted)
        self.master, self.replica = self.replica, self.master
        self._rejoin()


class _SentinelServer(Server):
    """A Redis Sentinel process. Its options are the lines of its configuration file."""

    def command(self):
        self.folder.mkdir(parents=True)
        lines = ["bind 127.0.0.1", f"port {self.port}", f"dir {self.folder}", *self.options]
        (self.folder / "sentinel.conf").write_text("\n".join(lines))
        return [self.program, str(self.folder / "sentinel.conf"), "--sentinel"]


class Sentinel(Replicated):
    """A master and a replica under one Sentinel."""

    async def __aenter__(self):
        self.master = self.server("a", *_REPLICATION)
        self.replica = self.server("b", *_REPLICATION)
        self.replica.client.replicaof("127.0.0.1", self.master.port)
        await eventually(lambda: self.master.client.info("replication")["connected_slaves"])
        lines = [
            f"sentinel monitor main 127.0.0.1 {self.master.port} 1",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 3000",
        ]
        self.sentinel = self.server("sentinel", *lines, kind=_SentinelServer)
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/main"
        return self

    def _replica_known(self):
        return any(one["flags"] == "slave" for one in self.sentinel.client.sentinel_slaves("main"))

    def _promoted(self):
        return self.sentinel.client.sentinel_master("main")["port"] == self.replica.port

    def _rejoin(self):
        self.replica.options = [*map(str, _REPLICATION), "--replicaof", "127.0.0.1", str(self.master.port)]
        self.replica.start()


class Cluster(Replicated):
    """A Redis Cluster. One master holds the run's slot, and two more exist only to vote on its failover."""

    async def __aenter__(self):
        options = (
            "--cluster-enabled",
            "yes",
            "--cluster-node-timeout",
            1000,
            "--cluster-replica-validity-factor",
            0,
        )
        buses = [free_port() for _ in range(4)]
        self.nodes = [self.server(str(bus), *options, *_REPLICATION, "--cluster-port", bus) for bus in buses]
        self.master, self.replica, *voters = self.nodes
        slot_ranges = [(self.master, (2, 16383)), (voters[0], (0, 0)), (voters[1], (1, 1))]
        for epoch, (node, slots) in enumerate(slot_ranges, 1):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for node in self.nodes[1:]:
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", self.master.port, buses[0])
        name = self.master.client.execute_command("CLUSTER", "MYID")
        await eventually(lambda: self.replica.client.execute_command("CLUSTER", "REPLICATE", name))
        await eventually(self._replica_known)
        self.url = f"redis+cluster://127.0.0.1:{voters[0].port}"
        return self

    def _replica_known(self):
        def knows_replica(node):
            other_replicas = node.client.execute_command("CLUSTER", "NODES").count(" slave ")
            return other_replicas == (0 if node is self.replica else 1)

        return all(
            "cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") and knows_replica(node)
            for node in self.nodes
        )

    def _promoted(self):
        return self.replica.client.info("replication")["role"] == "master"

    def _rejoin(self):
        self.replica.start()


SETUPS = {"single": Single, "sentinel": Sentinel, "cluster": Cluster}
