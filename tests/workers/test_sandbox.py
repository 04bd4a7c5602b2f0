"""The sandbox, against files and servers of the tests' own. Each greedy program also stops by itself."""

import errno
import os
import socket
import subprocess
import sys
import uuid
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from pipeline.protocol.errors import is_outage
from tests.support.processes import until
from workers import Sandbox, SandboxError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def box():
    with Sandbox(memory_mib=64, disk_mib=1, output_mib=1, processes=8) as box:
        yield box


def python(box, code, **options):
    box.write("main.py", code)
    return box.run("python -S main.py", **options)


def named(name):
    return [one for one in psutil.process_iter(["cmdline"]) if (one.info["cmdline"] or [""])[0] == name]


def test_files_last_between_commands(box):
    box.write("src/main.py", "import sys; open('out', 'w').write(input() + 'é'); print(1); sys.exit('no')")
    result = box.run("python src/main.py", stdin="3")
    assert (result.exit_code, result.stdout, result.stderr, result.timed_out) == (1, "1\n", "no\n", False)
    assert box.read("out") == box.run("cat out").stdout == "3é"
    with Sandbox() as other, pytest.raises(FileNotFoundError):
        other.read("out")


def test_odd_input_and_output_are_the_commands_own(box):
    text = "x" * 500_000
    assert box.run("cat", stdin=text).stdout == text
    assert box.run(r"printf '\377'", stdin=text).stdout == "\ufffd"
    assert [box.run(command).exit_code for command in ("a\0", "kill -SEGV $$", "-x")] == [126, 139, 127]


def test_a_command_inherits_only_what_is_passed(box):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert box.run(f"echo hi >&{theirs.fileno()}", pass_fds=[theirs.fileno()]).exit_code == 0
        assert ours.recv(9) == b"hi\n"
    assert box.run("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "3"]


def test_our_files_variables_and_processes_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "hunter2")
    (tmp_path / "secret").write_text("hunter2")
    with Sandbox() as box:
        assert box.run(f"test -e {tmp_path}/secret || test -e {__file__}").exit_code == 1
        assert "hunter2" not in box.run("env; cat /proc/*/environ").stdout
        assert len(box.run("echo /proc/[0-9]*").stdout.split()) == 2
        assert box.run(f"test -w / || test -w /dev || test -w {Path(os.__file__).parent}").exit_code == 1


def test_our_server_is_out_of_reach(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "refused" in box.run(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").stderr


def test_a_program_has_a_user_name_and_its_own_localhost(box):
    code = """
import getpass, socket
with socket.create_server(("localhost", 0)) as server:
    socket.create_connection((socket.gethostname(), server.getsockname()[1])).close()
print(getpass.getuser())
"""
    assert python(box, code).stdout == "sandbox\n"


def test_read_and_write_stay_inside(box, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("ours")
    box.run(f"ln -s {secret} host; ln -s /proc/self/fd/0 link; ln -s /proc/self up")
    box.run("mkfifo pipe; truncate -s 9M big")
    for path in ("link", "up/comm", "../proc/self/comm", "pipe"):
        for use in (box.read, lambda path: box.write(path, "theirs")):
            with pytest.raises(OSError, match=r"Permission denied|Invalid argument"):
                use(path)
    for path in ("host", "big"):
        with pytest.raises(OSError, match=r"No such file|Permission denied|too large"):
            box.read(path)
    if tmp_path.is_relative_to("/tmp"):
        box.write("host", "theirs")  # the box's own file of that name
    assert secret.read_text() == "ours"


@pytest.mark.parametrize("command", ["sleep 5", "while ((SECONDS < 5)); do :; done", "exec sleep 5 >&- 2>&-"])
def test_time_is_limited(box, command):
    result = box.run(f"echo begun; {command}", timeout=0.15)
    assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, "begun\n")
    assert box.run("true").exit_code == 0


@pytest.mark.slow
def test_waiting_for_a_core_is_not_counted(box, processes):
    core = min(os.sched_getaffinity(0))
    for _ in range(3):
        busy = processes.start("bash", "-c", "while ((SECONDS < 10)); do :; done", output=subprocess.DEVNULL)
        os.sched_setaffinity(busy.pid, {core})
    work = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile time.process_time() < 0.3: pass"
    assert python(box, work, timeout=0.8).exit_code == 0


def test_memory_is_limited_for_the_whole_box(box):
    assert "MemoryError" in python(box, "bytearray(100 << 20)").stderr
    forks = "import os, time; {}; os.fork(); os.fork(); {}; time.sleep({})"
    assert python(box, forks.format("0", "x = b'x' * (30 << 20)", 5)).exceeded == "memory"
    assert (
        python(box, forks.format("x = b'x' * (30 << 20)", "0", 0.1)).exit_code == 0
    )  # shared, so counted once


def test_memory_cannot_be_held_outside_a_process(box):
    assert "not implemented" in python(box, "import os; os.memfd_create('x')").stderr
    assert "not implemented" in box.run("unshare --user true").stderr


def test_processes_are_limited(box):
    code = """
import os, time
for count in range(30):
    try:
        if not os.fork():
            time.sleep(5)
            os._exit(0)
    except BlockingIOError:
        break
print(count)
"""
    with Sandbox(processes=8) as other:
        assert [python(one, code).stdout for one in (box, box, other)] == ["8\n"] * 3


def test_disk_and_output_are_limited(box):
    result = box.run("head -c 3M /dev/zero")
    assert (result.exceeded, result.exit_code, len(result.stdout)) == ("output", 137, 2**20)
    assert "No space" in box.run("head -c 600K /dev/zero > a; head -c 600K /dev/zero > /dev/shm/b").stderr
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        box.write("c", "x" * 10_000)


def test_a_program_cannot_break_the_box(box):
    box.run("for signal in INT TERM STOP KILL; do kill -$signal $PPID; done; prlimit --pid $PPID --nofile=0")
    assert box.run("ls /proc/$PPID/fd").exit_code != 0
    assert box.run("echo well").stdout == "well\n"


def test_nothing_outlives_its_command(box):
    name = uuid.uuid4().hex
    box.run(f"setsid bash -c 'touch up; exec -a {name} sleep 20' & until test -e up; do :; done; sleep 0.05")
    assert (box.read("up"), named(name)) == ("", [])


async def test_leaving_the_block_ends_a_running_command():
    name = uuid.uuid4().hex
    with ThreadPoolExecutor() as pool:
        with Sandbox() as box:
            running = pool.submit(box.run, f"exec -a {name} sleep 20")
            await until(lambda: named(name))
        assert named(name) == []
        assert isinstance(running.exception(), SandboxError)
    with pytest.raises(RuntimeError, match="not open"):
        box.run("true")


@pytest.mark.slow
async def test_nothing_outlives_a_killed_owner():
    name = uuid.uuid4().hex
    code = f"from workers import Sandbox\nwith Sandbox(timeout=60) as box: box.run('exec -a {name} sleep 60')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as owner:
        await until(lambda: named(name))
        owner.kill()
    await until(lambda: not named(name))


def test_a_box_that_is_killed_is_an_outage(box):
    psutil.Process(box._bwrap.pid).children()[0].kill()
    with pytest.raises(SandboxError) as caught:
        box.run("true")
    assert is_outage(caught.value)


def test_a_host_that_cannot_isolate_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"not installed.*apt install bubblewrap"), Sandbox():
        pass
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match=r"No permissions.*user namespaces"), Sandbox():
        pass


def test_a_limit_must_be_positive():
    with pytest.raises(ValueError, match="disk_mib must be a positive"):
        Sandbox(disk_mib=0)


def test_a_virtual_environment_in_a_project_shows_only_its_packages(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    (tmp_path / ".env").write_text("KEY=1")
    (next(tmp_path.glob("lib/*/site-packages")) / "installed.py").write_text("print('here')")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    with Sandbox() as box:
        assert box.run(f"python -c 'import installed'; cat {tmp_path}/.env").stdout == "here\n"
