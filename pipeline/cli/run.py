"""`rollstream run`: a file of prompts in, a file of rollouts out."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli import chat_flags, flags, terminal
from pipeline.cli.progress import RunProgress
from pipeline.cli.worker_flags import WorkerFlags, stage_options, with_worker_flags
from pipeline.client.jobs import check_score_top_logprobs
from pipeline.files.chats import ChatFormat
from pipeline.files.output_settings import Settings
from pipeline.files.rollouts import Rollouts
from pipeline.files.rows import Rows
from pipeline.launch.config import WorkerConfig
from pipeline.launch.output_row import InputRow, output_row
from pipeline.launch.placement import stage_workers
from pipeline.launch.reward_specs import reward_identity
from pipeline.launch.rollout import choose_route, open_output, roll_out, stages_needed
from pipeline.launch.teachers import parse_teachers
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import Sampling
from pipeline.protocol.stages import Stage, after_sampling
from pipeline.protocol.status import WorkerInfo

_PROMPT_FLAGS = ("chat", "system", "system_column", "chat_template", "chat_template_kwargs")


@with_worker_flags(stage_options(without=["grace"]))  # its workers get no SIGTERM
def run(
    options: WorkerFlags,
    file: Annotated[
        str, typer.Argument(help="JSONL, JSON, CSV, TSV, Parquet, text, a dataset, an output, or -.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="JSONL, Parquet, or -.")],
    model: Annotated[str | None, typer.Option(help="Start a generate worker on this model.")] = None,
    reference: Annotated[str | None, typer.Option(help="Start a reference worker on this model.")] = None,
    teacher: flags.Teacher = None,
    score_top_logprobs: flags.ScoreTopLogprobs = 0,
    n: Annotated[
        int, typer.Option("-n", help="Samples for each prompt.", rich_help_panel=flags.SAMPLING)
    ] = 1,
    max_tokens: flags.MaxTokens = 256,
    temperature: flags.Temperature = 1.0,
    top_p: flags.TopP = 1.0,
    top_k: flags.TopK = 0,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    ignore_eos: flags.IgnoreEos = False,
    prompt_column: flags.PromptColumn = None,
    prompts_only: Annotated[
        bool,
        typer.Option(
            "--prompts-only", help="Draw new samples for an output's prompts.", rich_help_panel=flags.PROMPTS
        ),
    ] = False,
    encoding: flags.Encoding = None,
    chat: flags.Chat = False,
    system: flags.System = None,
    system_column: chat_flags.SystemColumn = None,
    chat_template: chat_flags.ChatTemplate = None,
    chat_template_kwargs: chat_flags.ChatTemplateKwargs = None,
    stages: Annotated[str | None, typer.Option(help="Default: those whose workers it starts.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the output's error rows again.")
    ] = False,
    worker_timeout: Annotated[float, typer.Option(help="Seconds to wait on a stage with no worker.")] = 300,
    redis: flags.RedisOrPrivate = None,
    run: flags.Run = "default",
) -> None:
    """Roll out a file of prompts, or grade an output again. Started again, it continues where it stopped."""
    _refuse_own_input(file, output)
    sampling = Sampling(
        n=n,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop or [],
        ignore_eos=ignore_eos,
    )
    config = options.config
    teachers = parse_teachers(teacher)
    available = stage_workers(config, model=model, reference=reference, teachers=teachers)
    route = choose_route(stages, available, shared_redis=bool(redis))
    check_score_top_logprobs(score_top_logprobs, route)
    workers = [worker for worker in available if worker.stage in stages_needed(route)]
    _refuse_unused(options, available, workers, model=model)
    chat_options = chat_flags.chat_options(chat_template, chat_template_kwargs)
    chat = chat or "episode" in route
    chat_format = ChatFormat(chat=chat, system=system, system_column=system_column, options=chat_options)
    rows = Rows(file, sampling, prompt_column=prompt_column, chat=chat_format, encoding=encoding)
    rollouts = None
    if rows.is_output and not prompts_only and not prompt_column:
        rollouts = _rollouts(rows, route, sampling, options)
    if rollouts:
        route = after_sampling(route)
        workers = [worker for worker in workers if not Stage(worker.role).paced]
    # What decides the results. An output continues only with the settings that it was begun with.
    settings = {
        "input": rows.source.fingerprint,
        "encoding": encoding,
        "model": model,
        "reference": reference,
        "reward": reward_identity(config.reward),
        "teacher": teachers,
        "score_top_logprobs": score_top_logprobs,
        "agent": config.agent,
        "stages": route,
        "prompt_column": prompt_column,
        "chat": chat,
        "system": system,
        "system_column": system_column if rollouts else rows.system_column,
        "chat_template": chat_options.chat_template,
        "chat_template_kwargs": chat_options.chat_template_kwargs,
        "engine": config.engine,
        "dtype": config.dtype,
        "engine_args": config.engine_args,
        "engine_model": config.engine_model,
        **(rollouts.fallback if rollouts else dict(sampling)),
    }

    with open_output(output, settings, retry_failed=retry_failed) as out:
        progress = RunProgress(out, total_rows=rows.count)

        def record(row: InputRow, outcome: Group | Failure) -> None:
            out.write(output_row(row, outcome))
            progress.add(outcome)

        if len(out.done) < rows.count:
            with progress.shown():
                asyncio.run(
                    roll_out(
                        (row for row in rollouts or rows if row.id not in out.done),
                        route=route,
                        score_top_logprobs=score_top_logprobs,
                        workers=workers,
                        url=redis,
                        run=run,
                        worker_timeout=worker_timeout,
                        on_ready=progress.start,
                        on_served=lambda stage, worker: out.check(_served_by(stage, worker)),
                        on_outcome=record,
                    )
                )
        out.finish()
    terminal.say(progress.summary())
    if out.failed and out.resumable and not retry_failed:
        terminal.say("to run the failed rows again, add --retry-failed")
    is_graded = any(Stage.parse(stage).kind == "reward" for stage in route)
    if is_graded and progress.every_reward_failed():
        raise PipelineError("the reward failed on every sample; each one's reward_error says why")
    raise typer.Exit(1 if out.failed else 0)


def _refuse_own_input(file: str, output: Path) -> None:
    if output.is_file() and Path(file).is_file() and output.samefile(file):
        raise InvalidRequest(f"{output} is also the input; choose another output")


def _refuse_unused(
    options: WorkerFlags, asked: Sequence[WorkerConfig], started: Sequence[WorkerConfig], *, model: str | None
) -> None:
    """Refuse the flags of the workers that `--stages` leaves out. Others may use `--model` as a tokenizer."""
    options.refuse_unused(started)
    for worker in asked:
        if worker not in started and worker.role == "reference":
            options.refuse_given(
                ["teacher" if worker.name else "reference"], f"--stages lacks {worker.stage}"
            )
    if not any(worker.model == model for worker in started if worker.role != "reference"):
        options.refuse_given(["model"], "--stages lacks generate")


def _served_by(stage: str, worker: WorkerInfo) -> Settings:
    """Return the setting that tells apart the models or rewards with which a stage can be served."""
    return {f"model or reward in the {stage} stage": worker.fingerprint or worker.model}


def _rollouts(rows: Rows, route: list[str], sampling: Sampling, options: WorkerFlags) -> Rollouts | None:
    """Return an output's rollouts, or None if no stage of the route would grade or score them."""
    name = rows.source.name
    if not after_sampling(route):
        terminal.say(f"{name} is an output, and nothing grades or scores it; its prompts get new samples")
        return None
    options.refuse_given(_PROMPT_FLAGS, f"{name} is an output, whose prompts stay without --prompts-only")
    rollouts = Rollouts(
        rows,
        {field: value for field, value in sampling if field in options.own_flags},
        needs_temperature=any(Stage.parse(stage).kind == "reference" for stage in route),
    )
    if after_sampling(route) != route:
        terminal.say(
            f"{name} is an output, so its prompts and samples stay as they are; --prompts-only draws anew"
        )
    return rollouts
