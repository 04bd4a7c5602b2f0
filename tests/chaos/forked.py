"""Processes that are forked from a server which has done their imports.

A run restarts hundreds of them, and importing torch each time would take most of its time.
"""

import multiprocessing
import os
import signal
import threading

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.chaos.actors", "tests.chaos.policy", "tests.chaos.worker"])


class Forked:
    """Like `Child`, but it runs a function. Its errors are appended to the file `log`."""

    def __init__(self, function, arguments, log):
        self._process = _CONTEXT.Process(target=_run, args=(function, arguments, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()


def _run(function, arguments, log):
    os.setsid()
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    function(*arguments)


def _die_with_parent():
    multiprocessing.parent_process().join()
    os.kill(os.getpid(), signal.SIGKILL)
