"""The lines that `rollstream train` prints after each step and each evaluation."""

from pipeline.cli import terminal
from pipeline.files.steps import StepMetrics

_PROBLEMS = ("truncated", "errors", "failed", "dropped")  # shares, which are shown only above 0


def show_step(line: StepMetrics, steps: int) -> None:
    rewards = {name: mean for name, mean in line.metrics.items() if name.startswith("reward")}
    losses = {name: line.metrics[name] for name in ("errors", "failed", "dropped") if name in line.metrics}
    _say(
        f"step {line.step}/{steps}",
        *_phrases(rewards | losses),
        f"kl {line.kl:.4f}",
        *_teacher_kls(line.teacher_kl),
        f"staleness {line.staleness}",
        f"gap {line.logprob_gap:.1e}",
        f"{line.seconds:.1f} s",
    )


def show_evaluation(line: StepMetrics) -> None:
    rewards = {name: mean for name, mean in line.metrics.items() if name.startswith(("reward", "pass@"))}
    _say(
        f"eval at step {line.step}",
        *_phrases(rewards | line.metrics),
        *_teacher_kls(line.teacher_kl),
        f"{line.seconds:.1f} s",
    )
    if line.problem:
        terminal.say(f"  first error, in prompt {line.problem}")


def _phrases(metrics: dict[str, float]) -> list[str]:
    return [f"{name} {value:.3f}" for name, value in metrics.items() if value or name not in _PROBLEMS]


def _teacher_kls(kls: dict[str, float]) -> list[str]:
    return [f"kl to {name} {kl:.4f}" for name, kl in kls.items()]


def _say(*phrases: str) -> None:
    terminal.say("  ".join(phrases))
