"""`rollstream train`. Under torchrun: `torchrun --nproc-per-node N -m workers.training ...`."""

import asyncio
import shlex
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline import Failure, InvalidRequest, Sampling
from pipeline.cli import chat_flags, flags, terminal
from pipeline.cli.worker_flags import WorkerFlags, stage_options, with_worker_flags
from pipeline.client.jobs import check_final_turn, make_job
from pipeline.files.chats import ChatFormat
from pipeline.files.rows import Rows
from pipeline.launch.config import WorkerConfig
from pipeline.launch.placement import stage_workers
from pipeline.launch.reward_specs import reward_identity
from pipeline.launch.teachers import parse_teachers
from pipeline.protocol.chat import is_chat
from pipeline.protocol.stages import reference_stage
from pipeline.protocol.status import WorkerInfo
from workers.training import tasks

app = terminal.new_app()


@app.command(cls=terminal.GroupedHelp, no_args_is_help=True)
@with_worker_flags(stage_options(without=["grace"]))  # its workers get no SIGTERM
def train(
    options: WorkerFlags,
    model: Annotated[str, typer.Option(help="The model to start from, and the reference.")],
    steps: Annotated[int, typer.Option(min=1)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Started again, it resumes from here.")],
    file: Annotated[str | None, typer.Argument(help="The prompts. Default: single-digit sums.")] = None,
    groups: Annotated[int, typer.Option(min=1, help="Prompts in a step, for each rank.")] = 4,
    micro_batch_tokens: Annotated[
        int, typer.Option(min=1, help="Tokens in a forward pass. A longer sample runs alone.")
    ] = 4096,
    n: Annotated[
        int, typer.Option("-n", min=1, help="Samples for each prompt.", rich_help_panel=flags.SAMPLING)
    ] = 8,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Default: 256, and 16 for the sums.", rich_help_panel=flags.SAMPLING),
    ] = None,
    temperature: flags.Temperature = 1.0,
    learning_rate: Annotated[float, typer.Option(min=0)] = 2e-5,
    beta: Annotated[float, typer.Option(min=0, help="The KL term's weight. 0 needs no reference.")] = 0.01,
    teacher: flags.Teacher = None,
    teacher_weight: Annotated[float, typer.Option(min=0, help="The weight of the KL to the teachers.")] = 1.0,
    score_top_logprobs: flags.ScoreTopLogprobs = 8,
    max_staleness: Annotated[int, typer.Option(min=0, help="Versions that a rollout may lag.")] = 0,
    skip_uniform: Annotated[
        bool, typer.Option("--skip-uniform", help="Drop groups whose rewards are all equal.")
    ] = False,
    skip_uniform_on: Annotated[
        str | None, typer.Option(metavar="NAME", help="The same, comparing only this part of the reward.")
    ] = None,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 4,
    rollouts: Annotated[bool, typer.Option(help="Write each step's groups to DIR/rollouts.")] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**20)] = 0,
    eval_file: Annotated[
        str | None,
        typer.Option("--eval", metavar="FILE", help="Held-out prompts, for before and after training."),
    ] = None,
    eval_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Evaluate after every N steps too.")
    ] = None,
    prompt_column: flags.PromptColumn = None,
    encoding: flags.Encoding = None,
    chat: flags.Chat = False,
    system: flags.System = None,
    system_column: chat_flags.SystemColumn = None,
    chat_template: chat_flags.ChatTemplate = None,
    chat_template_kwargs: chat_flags.ChatTemplateKwargs = None,
    store: Annotated[str | None, typer.Option(metavar="DIR_OR_URL", help="Default: DIR/weights.")] = None,
    redis: flags.RedisOrPrivate = None,
    run: flags.Run = "default",
) -> None:
    """Train a model with GRPO, or distil a teacher into it. Without --redis it starts its own workers.

    --device and --dtype are the workers'. The trainer keeps its weights in float32. On a GPU it computes in
    bfloat16, unless the workers use float32.
    """
    config = options.config
    if eval_every and not eval_file:
        raise InvalidRequest("--eval-every needs --eval FILE")
    teachers = parse_teachers(teacher)
    if not teachers:
        options.refuse_given(["teacher_weight", "score_top_logprobs"], "there is no --teacher")
    if not file:
        options.refuse_given(["system", "system_column"], "the sums have a system message of their own")
    if not file and not eval_file:
        options.refuse_given(["prompt_column", "encoding"], "there is no prompt file")
    has_signal = bool(config.reward or config.agent or teachers)
    if file and not has_signal and not redis:
        raise InvalidRequest("a prompt file needs --reward, --teacher, or an --agent that returns a reward")
    if n == 1 and (config.reward or not teachers):
        raise InvalidRequest("-n: rewards are compared within a group, which needs at least 2 samples")
    if not file and not has_signal:
        config = config.replace(reward=tasks.ARITHMETIC_REWARD)
    reference = model if beta else None
    workers = [] if redis else stage_workers(config, model=model, reference=reference, teachers=teachers)
    # With --redis, the first two still choose the published dtype, and the others are checked.
    options.refuse_unused(workers, allow=["device", "dtype", "agent", "reward"])

    stages = _stages(config, beta=beta, teachers=teachers)
    sampling = Sampling(n=n, max_tokens=max_tokens or (256 if file else 16), temperature=temperature)
    chat_options = chat_flags.chat_options(chat_template, chat_template_kwargs)
    chat = chat or bool(config.agent)
    chat_format = ChatFormat(chat=chat, system=system, system_column=system_column, options=chat_options)
    if file:
        rows = Rows(file, sampling, prompt_column=prompt_column, chat=chat_format, encoding=encoding)
        jobs = _usable_jobs(rows, stages)
        fingerprint = rows.source.fingerprint
    else:
        jobs = [{**job, "sampling": sampling, **vars(chat_options)} for job in tasks.arithmetic()]
        fingerprint = None
    if eval_file:
        eval_rows = Rows(
            eval_file, sampling, prompt_column=prompt_column, chat=chat_format, encoding=encoding
        )
        eval_jobs = _usable_jobs(eval_rows, stages)

    if teachers:
        jobs = [{**job, "score_top_logprobs": score_top_logprobs} for job in jobs]

    # These import torch, so they wait until the flags and the prompts are known to be good.
    from workers.cli.train_progress import show_evaluation, show_step
    from workers.model import architecture, loading
    from workers.model.devices import choose_devices, choose_dtype
    from workers.training.distillation import check_vocabularies
    from workers.training.folder import Folder
    from workers.training.held_out import HeldOut
    from workers.training.launch import leave_memory_for_trainer, run_identity, train_rank
    from workers.training.ranks import Ranks
    from workers.training.settings import Settings

    loading.quiet()
    loading.model_class(architecture.load_config(model))  # refuses a bad model before any worker starts
    if not redis:
        has_chats = any(is_chat(job["prompt"]) for job in jobs)
        check_vocabularies(model, teachers, chat_options if has_chats else None)
    folder = Folder(out)
    ranks = Ranks()
    saved = folder.saved()
    settings = Settings(
        model=model,
        steps=steps,
        groups=groups,
        micro_batch_tokens=micro_batch_tokens,
        learning_rate=learning_rate,
        beta=beta,
        teacher_weight=teacher_weight,
        stages=stages,
        skip_uniform=skip_uniform_on or skip_uniform,
        max_staleness=max_staleness,
        save_every=save_every,
        save_rollouts=rollouts,
        seed=seed,
        seeded_draws=not redis and config.engine != "sglang",  # SGLang takes no seed by default
        store=store or out / "weights",
        identity=run_identity(folder, ranks, model=model, input=fingerprint, seed=seed),
        served_dtype=choose_dtype(config.dtype, choose_devices(config.device)[0]),
    )
    workers = leave_memory_for_trainer(workers, ranks)

    held_out = None
    if eval_file:
        held_out = HeldOut(
            eval_jobs,
            fingerprint=eval_rows.source.fingerprint,
            every=eval_every,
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
                on_served=partial(_check_served, options.config, teachers),
                on_step=partial(show_step, steps=steps),
                held_out=held_out,
            )
        )
    ranks.close()
    if ranks.first:
        evaluations = "eval_metrics.jsonl, eval/, " if eval_file else ""
        saved_steps = "rollouts/, " if rollouts else ""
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


def _check_served(asked: WorkerConfig, teachers: Mapping[str, str], stage: str, worker: WorkerInfo) -> None:
    """Refuse a worker that serves another reward, agent or teacher than the flags name."""
    teacher = {reference_stage(name): model for name, model in teachers.items()}.get(stage)
    if stage == "reward" and asked.reward and worker.reward != reward_identity(asked.reward):
        flag, served = f"--reward {reward_identity(asked.reward)}", worker.reward
    elif stage == "episode" and worker.model != asked.agent:
        flag, served = f"--agent {asked.agent}", worker.model
    elif (
        teacher and Path(worker.model or "").name != Path(teacher).name
    ):  # its folder may lie elsewhere there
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
