"""A built wheel, used from a folder that is not the checkout."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from pipeline import InvalidRequest
from pipeline.runtime.child import free_port
from pipeline.runtime.extras import require
from tests.support.processes import until

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The folder that the wheel is installed in. Its source is deleted."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("target")
    for name in ("pipeline", "workers"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", target, source
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shutil.rmtree(source)
    return target


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_beside_modules_of_the_same_names(target, tmp_path):
    files = (path for name in ("pipeline", "workers") for path in (ROOT / name).rglob("*.*"))
    wanted = {path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts}
    assert wanted <= {path.relative_to(target) for path in target.rglob("*")}

    for name in ("pipeline.py", "workers.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    (tmp_path / "mine.py").write_text("def one(completions, **_): return [1] * len(completions)")
    command = (
        target / "bin" / "rollstream",
        "run",
        "-",
        "-o",
        "out.jsonl",
        "--engine=stub",
        "--reward=mine:one",
    )
    env = {**os.environ, "PYTHONPATH": str(target)}
    done = subprocess.run(command, input="a prompt", text=True, capture_output=True, cwd=tmp_path, env=env)
    assert (done.returncode, "mean reward 1.000" in done.stderr) == (0, True), done.stderr


@pytest.mark.slow
async def test_the_wheel_serves_every_file_of_the_page(target, tmp_path, processes):
    (tmp_path / "out.jsonl").touch()
    port = free_port()
    env = {"PYTHONPATH": str(target)}
    processes.start(target / "bin" / "rollstream", "view", tmp_path / "out.jsonl", "--port", port, env=env)
    # The mark shows that the installed files are served, and not the checkout's.
    (target / "pipeline/viewer/page/mark.txt").write_text("installed")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:

        def get_index():
            with suppress(httpx.ConnectError):
                return client.get("/")

        page = ROOT / "pipeline/viewer/page"
        assert (await until(get_index)).content == (page / "index.html").read_bytes()
        assert client.get("/mark.txt").text == "installed"
        for file in page.iterdir():
            assert client.get(f"/{file.name}").content == file.read_bytes(), file.name
        assert client.get("/app.js").headers["content-type"].startswith("text/javascript")


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(InvalidRequest, match=r"pip install '\.\[math\]'"):
        require("not_installed", "math")
