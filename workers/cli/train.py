"""`rollstream train`. Under torchrun: `torchrun --nproc-per-node N -m workers.training`."""

import asyncio
import shlex
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline import Failure, InvalidRequest, Sampling
from pipeline.cli import flags, terminal
from pipeline.cli.flags import PromptFlags
from pipeline.client.jobs import check_final_turn, make_job
from pipeline.config import WorkerConfig, parse_teachers, reward_identity
from pipeline.inputs.prompts import Rows
from pipeline.launch.placement import stage_workers
from pipeline.outputs.steps import StepMetrics
from pipeline.protocol.samples import is_chat
from pipeline.protocol.stages import reference_stage
from pipeline.protocol.status import WorkerInfo
from workers.training import tasks
from workers.training.options import TrainOptions

_PROBLEMS = ("truncated", "errors", "failed", "dropped")  # shares, which are shown only above 0

app = terminal.new_app()

# Worker options that count with --redis too: they choose the published dtype and the route.
_TRAINER_READS = {"device", "dtype", "agent", "reward"}
_NOT_RECORDED = {"model", "seed", "steps"}  # the first two cannot change at a resume, and the last often does


def show_step(line: StepMetrics, steps: int) -> None:
    rewards = {name: mean for name, mean in line.metrics.items() if name.startswith("reward")}
    losses = {name: line.metrics[name] for name in ("errors", "failed", "dropped") if name in line.metrics}
    _say(
        f"step {line.step}/{steps}",
        *_phrases(rewards | losses),
        f"kl {line.kl:.4f}",
        *_teacher_kls(line.teacher_kl),
        "skipped, as its gradient is not finite" if line.grad_norm is None else f"grad {line.grad_norm:.3g}",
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


@app.command(cls=terminal.GroupedHelp, no_args_is_help=True)
@flags.from_models
def train(
    options: TrainOptions,
    sampling: Annotated[Sampling, flags.Fields(["temperature"])],
    prompts: PromptFlags,
    config: Annotated[WorkerConfig, flags.stage_fields(without=["grace"])],  # its workers get no SIGTERM
    command_line: flags.CommandLine,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Started again, it resumes from here.")],
    file: Annotated[str | None, typer.Argument(help="The prompts. Default: single-digit sums.")] = None,
    config_file: flags.ConfigFile = None,
    teacher: flags.Teacher = None,
    score_top_logprobs: flags.ScoreTopLogprobs = 8,
    store: Annotated[str | None, typer.Option(metavar="DIR_OR_URL", help="Default: DIR/weights.")] = None,
    redis: flags.RedisOrPrivate = None,
    run: flags.Run = "default",
) -> None:
    """Train a model with GRPO, or distil a teacher into it. Without --redis it starts its own workers.

    --device and --dtype are the workers'. The trainer keeps its weights in float32. On a GPU it computes in
    bfloat16, unless the workers use float32.
    """
    model, steps = options.model, options.steps
    if options.eval_every and not options.eval:
        raise InvalidRequest("--eval-every needs --eval FILE")
    teachers = parse_teachers(teacher)
    if not teachers:
        command_line.refuse(["teacher_weight", "score_top_logprobs"], "there is no --teacher")
    if options.objective == "cispo":
        command_line.refuse(["clip_low"], "cispo only caps a token's weight")
    if options.skip_uniform_on and not options.skip_uniform:
        command_line.refuse(["skip_uniform"], "--skip-uniform-on drops groups all the same")
    if not file:
        command_line.refuse(["system", "system_column"], "the sums have a system message of their own")
    if not file and not options.eval:
        command_line.refuse(["prompt_column", "encoding"], "there is no prompt file")
    has_signal = bool(config.reward or config.agent or teachers)
    if file and not has_signal and not redis:
        raise InvalidRequest("a prompt file needs --reward, --teacher, or an --agent that returns a reward")
    if options.n == 1 and (config.reward or not teachers):
        raise InvalidRequest("-n: rewards are compared within a group, which needs at least 2 samples")
    check_served = partial(_check_served, reward_identity(config.reward), config.agent, teachers)
    if not file and not has_signal:
        config = config.replace(reward=tasks.ARITHMETIC_REWARD)
    reference = model if options.beta else None
    workers = [] if redis else stage_workers(config, model=model, reference=reference, teachers=teachers)
    command_line.refuse_unused(config.model_fields_set - _TRAINER_READS, workers)

    stages = _stages(config, beta=options.beta, teachers=teachers)
    max_tokens = options.max_tokens or (sampling.max_tokens if file else 16)
    sampling = Sampling(n=options.n, max_tokens=max_tokens, **sampling.model_dump(exclude_unset=True))
    prompts.chat |= bool(config.agent)
    if file:
        rows = prompts.rows(file, sampling)
        jobs = _usable_jobs(rows, stages)
        fingerprint = rows.source.fingerprint
    else:
        jobs = [{**job, "sampling": sampling, **vars(prompts.chat_options)} for job in tasks.arithmetic()]
        fingerprint = None
    if options.eval:
        eval_rows = prompts.rows(options.eval, sampling)
        eval_jobs = _usable_jobs(eval_rows, stages)
    if teachers:
        jobs = [{**job, "score_top_logprobs": score_top_logprobs} for job in jobs]

    choices = options.model_dump(exclude=_NOT_RECORDED) | prompts.model_dump(mode="json")
    choices |= {"reward": reward_identity(config.reward), "agent": config.agent, "teacher": teachers}
    choices |= {"temperature": sampling.temperature, "max_tokens": max_tokens}
    if options.schedule != "constant":  # its learning rate depends on them
        choices["steps"] = steps

    # These import torch, so they wait until the flags and the prompts are known to be good.
    from workers.model.checkpoint import architecture, loading
    from workers.model.devices import choose_devices, choose_dtype
    from workers.training.folder import Folder, Settings
    from workers.training.held_out import HeldOut
    from workers.training.launch import leave_memory_for_trainer, run_identity, train_rank
    from workers.training.loss import check_vocabularies
    from workers.training.ranks import Ranks

    loading.quiet()
    loading.model_class(architecture.load_config(model))  # refuses a bad model before any worker starts
    if not redis:
        has_chats = any(is_chat(job["prompt"]) for job in jobs)
        check_vocabularies(model, teachers, prompts.chat_options if has_chats else None)
    folder = Folder(out)
    ranks = Ranks()
    if ranks.first:
        folder.claim()
    ranks.barrier()
    saved = folder.saved()
    settings = Settings(
        **dict(options),
        store=store or out / "weights",
        stages=stages,
        seeded_draws=not redis and config.engine != "sglang",  # SGLang takes no seed by default
        identity=run_identity(folder, ranks, model=model, input=fingerprint, seed=options.seed),
        choices=choices,
        served_dtype=choose_dtype(config.dtype, choose_devices(config.device)[0]),
    )
    if config_file and ranks.first and config_file.is_file():
        (out / "run.toml").write_bytes(config_file.read_bytes())
    workers = leave_memory_for_trainer(workers, ranks)

    held_out = None
    if options.eval:
        held_out = HeldOut(
            eval_jobs,
            fingerprint=eval_rows.source.fingerprint,
            every=options.eval_every,
            settings=settings,
            folder=out,
            resumed_at=saved.step if saved else None,
            show=show_evaluation,
        )
    if not saved or saved.step < steps or (held_out and held_out.is_due(saved.step)):
        asyncio.run(
            train_rank(
                settings,
                jobs,
                folder=folder,
                ranks=ranks,
                workers=workers,
                url=redis,
                run=run,
                on_served=check_served,
                on_step=partial(show_step, steps=steps),
                held_out=held_out,
            )
        )
    ranks.close()
    if ranks.first:
        evaluations = "eval_metrics.jsonl, eval/, " if options.eval else ""
        saved_steps = "rollouts/, " if options.rollouts else ""
        terminal.say(f"{out}: checkpoint, {saved_steps}{evaluations}metrics.jsonl and reward.png")
        terminal.say(f"to read it: rollstream view {shlex.quote(str(out))}")


def _stages(config: WorkerConfig, *, beta: float, teachers: Collection[str]) -> list[str]:
    """Return each job's route. With an agent's own reward or a teacher, jobs need no reward stage."""
    stages = ["episode" if config.agent else "generate"]
    if config.reward or not (config.agent or teachers):
        stages.append("reward")
    if beta:
        stages.append("reference")
    return [*stages, *map(reference_stage, teachers)]


def _check_served(
    reward: str | None, agent: str | None, teachers: Mapping[str, str], stage: str, worker: WorkerInfo
) -> None:
    """Refuse a worker that serves another reward, agent or teacher than the flags name."""
    teacher = {reference_stage(name): model for name, model in teachers.items()}.get(stage)
    if stage == "reward" and reward and worker.reward != reward:
        flag, served = f"--reward {reward}", worker.reward
    elif stage == "episode" and worker.model != agent:
        flag, served = f"--agent {agent}", worker.model
    elif teacher and Path(worker.model or "").name != Path(teacher).name:  # it may lie elsewhere there
        flag, served = f"--teacher {teacher}", worker.model
    else:
        return
    raise InvalidRequest(
        f"{flag}: the run's {stage} workers serve {served}; name that, or choose another --run"
    )


def _usable_jobs(rows: Rows, stages: list[str]) -> list[dict[str, Any]]:
    """Return the keywords of `Pipeline.submit` for each row, and print why any row is skipped."""
    jobs = []
    for row in rows:
        if isinstance(row, Failure):
            terminal.say(f"skipped {row.message}")
            continue
        try:
            job = make_job(**row.job)
            check_final_turn(job, stages)
            if job.samples:
                raise InvalidRequest("it has completions, and training draws its own")
            jobs.append(row.job)
        except InvalidRequest as error:
            terminal.say(f"skipped {row.where}: {error}")
    if not jobs:
        raise InvalidRequest(f"{rows.source.name} has no usable prompt")
    return jobs
