"""fakeredis over TCP, for machines with no Redis server: `python -m pipeline.streams.fake_server PORT`.

If `FAKEREDIS_PASSWORD` is set, each connection must begin by logging in with it.
"""

import os
import secrets
import select
import socket
import sys
from contextlib import suppress
from typing import Any

from fakeredis import TcpFakeServer
from redis.exceptions import RedisError

_POLL_SECONDS = 0.01  # how soon a blocked command's reply is noticed


def serve(port: int, password: bytes) -> None:
    """Serve on loopback until the process ends."""
    server = TcpFakeServer(("127.0.0.1", port))
    server.fake_server.config[b"requirepass"] = password  # it checks a login, but asks for none
    default_handler: Any = server.RequestHandlerClass

    class BlockReadingHandler(default_handler):  # type: ignore[misc]
        """Reads blocks from a blocking socket. The default one reads lines, and stalls on large arrays."""

        def handle(self) -> None:
            self.connection.setblocking(True)
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = self.current_client
            with suppress(OSError):
                if password and not _begins_with_login(self.connection, password):
                    self.writer.write(b"-NOAUTH Authentication required.\r\n")
                    return
                while True:
                    if client.can_read():
                        try:
                            self.writer.dump(client.read_response())
                        except RedisError as error:
                            self.writer.dump(error)
                    elif select.select([self.connection], [], [], _POLL_SECONDS)[0]:
                        data = self.connection.recv(1 << 22)
                        if not data:
                            return
                        client.get_socket().sendall(data)

    server.RequestHandlerClass = BlockReadingHandler
    server.serve_forever()


def _begins_with_login(connection: socket.socket, password: bytes) -> bool:
    """Whether the first command ends with the password, as `AUTH` and `HELLO ... AUTH` do."""
    ending = password + b"\r\n"
    return secrets.compare_digest(connection.recv(1024, socket.MSG_PEEK)[-len(ending) :], ending)


if __name__ == "__main__":
    serve(int(sys.argv[1]), os.environb.get(b"FAKEREDIS_PASSWORD", b""))
