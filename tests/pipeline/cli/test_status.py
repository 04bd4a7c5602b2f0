"""How `rollstream status` lays out a run."""

from rich.console import Console

from pipeline.cli.admin import render
from pipeline.protocol.status import Problem, ResultsStatus, RunStatus, StageStatus, WorkerStatus


def test_it_formats_figures_leaves_unreported_ones_empty_and_keeps_text_as_text():
    stage = StageStatus(
        workers=1, backlog=1200, running=3, oldest_seconds=4.2, jobs_per_second=5.25, finished=6, failed=0
    )
    generator = WorkerStatus(
        name="a", role="generate", jobs=3, model="[red]m", version=0, tokens_per_second=1234.4, cache=0.25
    )
    generator.swap_seconds = 1.5
    generator.drafted_tokens, generator.accepted_tokens = 50, 30
    generator.slow_path = "the CPU kernels need float32"
    state = RunStatus(
        run="r",
        version=2,
        stages={"generate": stage},
        bottleneck="generate",
        workers=[
            generator,
            WorkerStatus(name="b", role="reward", jobs=0, reward_errors=7, problem="\x1b[2J"),
            WorkerStatus(name="c", role="generate", jobs=0, refusing=True, problem="it failed 5 jobs"),
        ],
        results=ResultsStatus(waiting=1, uncommitted=2, consumers=1, staleness=None),
        dead_letters=0,
        counts={"dropped_stale": 8},
        silent_workers=[WorkerStatus(name="d", role="reward", jobs=0, heard_seconds=41.2)],
        summary="Work is moving.",
        diagnosis=[Problem(kind="worker_sick", text="b: \x1b[2J", command=f"rollstream {'x ' * 99}y")],
    )
    console = Console(width=160, color_system=None)
    with console.capture() as capture:
        console.print(render(state), crop=False)
    lines = capture.get().splitlines()
    assert [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines if "│" in line] == [
        ["generate", "1", "1,200", "3", "4", "5.2", "6", "0"],
        ["a", "generate", "", "[red]m", "0", "3", "1,234", "25%", "60%", "1.50"],
        ["b", "reward", "", "", "", "0", "", "", "", ""],
        ["c", "generate", "", "", "", "0", "", "", "", ""],
        ["d, last heard 41 s ago", "reward", "", "", "", "", "", "", "", ""],
    ]
    assert lines[-7:] == [
        "bottleneck: generate",
        "results: 1 waiting, 2 uncommitted, 1 consumers, staleness 0",
        "dead letters: 0, dropped stale: 8, reward errors: 7",
        "slower path on 1 of the generate workers: the CPU kernels need float32",
        "Work is moving.",
        r"b: \x1b[2J",
        f"  rollstream {'x ' * 99}y",
    ]
