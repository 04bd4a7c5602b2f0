"""`rollstream train`. A single rank runs in this process. Several are processes that run this command again.

torchrun can start those too: `torchrun --nproc-per-node N -m workers.training`.
"""

import asyncio
import json
import math
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pipeline import InvalidRequest, Sampling
from pipeline.cli import flags, terminal
from pipeline.cli.flags import PromptFlags
from pipeline.config import OPTIONS, WorkerConfig, flag_name, parse_teachers, variable_name
from pipeline.launch.launcher import Launcher, open_launcher, read_sizes
from pipeline.launch.placement import plan
from pipeline.launch.plan import PROMPT_TOKENS, Job, Plan, Training, stage_workers
from pipeline.launch.private_redis import redis_or_private
from pipeline.launch.supervisor import LAUNCHED_REDIS, Supervisor
from pipeline.protocol.stages import reference_stage
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import cancel
from workers.training.logs import Logs
from workers.training.options import TrainOptions
from workers.training.tasks import ARITHMETIC_REWARD, Task, input_fingerprint, parse_tasks

app = terminal.new_app()

# Worker options that count with --redis too: they choose the published dtype and the route.
_TRAINER_READS = {"device", "dtype", "agent", "reward"}
# The first three cannot change at a resume, the next two change no result, and the last two are the tasks'.
_NOT_RECORDED = {"model", "seed", "train_towers", "steps", "report_to", "n", "max_tokens"}


@app.command(cls=terminal.GroupedHelp, no_args_is_help=True)
@flags.from_models
def train(
    options: TrainOptions,
    sampling: Annotated[Sampling, flags.Fields(without=TrainOptions.model_fields)],
    prompts: PromptFlags,
    config: Annotated[WorkerConfig, flags.stage_fields(without=["grace"])],  # its workers get no SIGTERM
    command_line: flags.CommandLine,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder for checkpoints and metrics. A run resumes from it."),
    ],
    file: Annotated[str | None, typer.Argument(help="The prompts. Default: single-digit sums.")] = None,
    config_file: flags.ConfigFile = None,
    tasks: Annotated[list[str] | None, typer.Option(hidden=True)] = None,  # the config's tables, as JSON
    teacher: flags.Teacher = None,
    score_top_logprobs: flags.ScoreTopLogprobs = 8,
    store: Annotated[
        str | None, typer.Option(metavar="DIR_OR_URL", help="The weight store. Default: DIR/weights.")
    ] = None,
    dry_run: flags.DryRun = False,
    ray: flags.Ray = None,
    redis: flags.RedisOrPrivate = None,
    run: flags.Run = "default",
) -> None:
    """Train a model with RL, or distil a teacher into it. Without --redis it starts its own workers.

    A --config file may have several [[tasks]] in place of FILE. --device and --dtype are the workers'.
    """
    model, steps = options.model, options.steps
    teachers = parse_teachers(teacher)
    has_own_workers = bool(ray or not redis)
    has_tables = "tasks" in command_line.names
    is_sums = not file and not has_tables
    if has_tables and (file or options.eval):
        raise InvalidRequest(f"with [[tasks]], each task has its own {'input' if file else 'eval'}")
    _refuse_flags(options, command_line, has_teachers=bool(teachers), is_sums=is_sums)

    if is_sums and not (config.reward or config.agent or teachers):
        config = config.replace(reward=ARITHMETIC_REWARD)
    has_reference = options.beta and not options.lora_rank  # without its adapter, the policy is the reference
    max_tokens = options.max_tokens or (16 if is_sums else sampling.max_tokens)
    task = Task(
        input=file,
        eval=options.eval,
        sampling=sampling.model_copy(update={"n": options.n, "max_tokens": max_tokens}),
        format=prompts,
        config=config.replace(model=model),
        references=[*(["reference"] if has_reference else []), *map(reference_stage, teachers)],
        score_top_logprobs=score_top_logprobs if teachers else 0,
    )
    mix = (
        parse_tasks(tasks or [], task, command_line.typed, starts_workers=has_own_workers)
        if has_tables
        else [task]
    )
    has_held_out = any(task.eval for task in mix)
    if options.eval_every and not has_held_out:
        raise InvalidRequest("--eval-every needs --eval FILE")

    workers = []
    if has_own_workers:
        shared = config.replace(reward=None, agent=None)
        workers += stage_workers(
            shared, model=model, reference=model if has_reference else None, teachers=teachers
        )
        workers += [worker for task in mix for worker in task.workers]
    command_line.refuse_unused(config.model_fields_set - _TRAINER_READS, workers)
    logs = Logs(steps, options.report_to or [])
    for task in mix:
        task.check(starts_workers=has_own_workers, overlong_buffer=options.overlong_buffer)

    placed, launched_redis = None, os.environ.get(LAUNCHED_REDIS)
    if not launched_redis:
        if "RANK" in os.environ and (ray or "trainer_ranks" in command_line.typed):
            raise InvalidRequest("torchrun has started the ranks; leave out --trainer-ranks and --ray")
        job = _job(options, config, workers, mix, out)
        with open_launcher(ray) as launcher:
            placed = _plan(launcher, job)
            if dry_run:
                print(placed.table(), _batch(options, placed), sep="\n")
                return
            if ray or (len(placed.ranks) > 1 and "RANK" not in os.environ):
                _refuse_pipes(
                    config_file,
                    prompts.chat_template,
                    *(one for task in mix for one in (task.input, task.eval)),
                )
                terminal.say(_batch(options, placed))
                asyncio.run(_launch(launcher, placed, url=redis, run=run, out=out))
                return
        assert placed.training
        options = options.model_copy(update={"micro_batch_tokens": placed.training.micro_batch_tokens})
        config = config.replace(dtype=placed.training.dtype)

    choices = options.model_dump(exclude=_NOT_RECORDED) | {"teacher": teachers}
    for task in mix:
        choices |= task.choices
    if options.schedule != "constant":  # its learning rate depends on them
        choices["steps"] = steps

    # These import torch, so they wait until the flags and the prompts are known to be good.
    import torch

    from workers.model.checkpoint import architecture, loading
    from workers.model.devices import choose_devices, choose_dtype
    from workers.text.processor import has_towers
    from workers.training.folder import Folder
    from workers.training.held_out import HeldOut
    from workers.training.launch import run_identity, train_rank
    from workers.training.ranks import Ranks
    from workers.training.settings import Settings
    from workers.training.teachers import Teachers

    loading.quiet()
    loading.model_class(architecture.load_config(model))  # refuses a bad model before any worker starts
    if options.train_towers and not has_towers(architecture.load_config(model)):
        raise InvalidRequest(f"--train-towers: {model} is a text-only model")
    if any(task.has_images for task in mix):
        for name in model, *(teachers.values() if has_own_workers else ()):
            if not has_towers(architecture.load_config(name)):
                raise InvalidRequest(f"the prompts have images, and {name} is a text-only model")
    faculty = Teachers(model, teachers, mix)
    if has_own_workers:
        faculty.align()

    def check_served(stage: str, worker: WorkerInfo) -> None:
        faculty.check_served(stage, worker)
        for task in mix:
            task.check_served(stage, worker)

    folder = Folder(out)
    ranks = Ranks(tp=options.trainer_tp, ep=options.trainer_ep)
    choices["trainer_ranks"] = ranks.count
    if placed and placed.rank_threads:
        torch.set_num_threads(placed.rank_threads)
    if ranks.first:
        folder.claim()
    ranks.barrier()
    saved = folder.saved()
    settings = Settings(
        **dict(options),
        store=store or out / "weights",
        stages=list(dict.fromkeys(stage for task in mix for stage in task.stages)),
        seeds_jobs=has_own_workers and config.engine != "sglang",  # SGLang takes no seed by default
        identity=run_identity(
            folder,
            ranks,
            model=model,
            input=input_fingerprint(mix),
            seed=options.seed,
            train_towers=options.train_towers,
        ),
        choices=choices,
        served_dtype=choose_dtype(config.dtype, choose_devices(config.device)[0]),
    )
    if config_file and ranks.first and config_file.is_file():
        (out / "run.toml").write_bytes(config_file.read_bytes())

    step = saved.step if saved else 0
    held_out = None
    if has_held_out:
        held_out = HeldOut(
            mix, settings, folder=out, resumed_at=step if saved else None, show=logs.evaluation
        )
    if step < steps or (held_out and held_out.is_due(step)):
        with logs:
            if ranks.first:
                logs.open(out, name=settings.identity.name, step=step, settings=choices | {"model": model})
            asyncio.run(
                train_rank(
                    settings,
                    mix,
                    folder=folder,
                    ranks=ranks,
                    plan=placed,
                    has_own_workers=has_own_workers,
                    url=launched_redis or redis,
                    is_private=not redis,
                    run=run,
                    on_served=check_served,
                    on_step=logs.step,
                    held_out=held_out,
                )
            )
    ranks.close()
    if ranks.first:
        evaluations = "eval_metrics.jsonl, eval/, " if held_out else ""
        saved_steps = "rollouts/, " if options.rollouts else ""
        terminal.say(f"{out}: checkpoint, {saved_steps}{evaluations}metrics.jsonl and reward.png")
        terminal.say(f"to read it: rollstream view {shlex.quote(str(out))}")


def _job(
    options: TrainOptions, config: WorkerConfig, workers: list[WorkerConfig], mix: list[Task], out: Path
) -> Job:
    is_given = "micro_batch_tokens" in options.model_fields_set
    training = Training(
        options.model,
        ranks=options.trainer_ranks,
        earlier_ranks=_earlier_ranks(out),
        lora_rank=options.lora_rank,
        train_towers=options.train_towers,
        micro_batch_tokens=options.micro_batch_tokens if is_given else None,
        multiple=math.lcm(options.trainer_tp, options.trainer_ep),
        dtype=config.dtype,
        overlaps=bool(options.max_staleness),
    )
    lengths = (task.sampling.max_tokens * (task.config.max_turns if task.config.agent else 1) for task in mix)
    return Job(workers, training, PROMPT_TOKENS + max(lengths))


def _earlier_ranks(out: Path) -> int | None:
    """Count the ranks that wrote the checkpoint. Whoever loads it reports any damage."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return len(json.loads((out / "checkpoint" / "rollstream.json").read_bytes())["consumers"])
    return None


def _plan(launcher: Launcher, job: Job) -> Plan:
    """Plan the run. Under torchrun the ranks are given, and other hosts are taken to be like this one."""
    hosts = launcher.hosts
    if "RANK" in os.environ and job.training:
        count = int(os.environ.get("WORLD_SIZE", 1))
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        job = replace(job, training=replace(job.training, ranks=count))
        if count > local:
            [host] = hosts
            others = (
                replace(host, name=str(index), devices=host.devices[:local])
                for index in range(count // local - 1)
            )
            hosts = [*others, host]
    return plan(hosts, job, read_sizes(job))


def _batch(options: TrainOptions, placed: Plan) -> str:
    """Say what the plan means for a step."""
    assert placed.training
    count, tokens = len(placed.ranks), placed.training.micro_batch_tokens
    prompts = f"{count} x {options.groups} prompts (--trainer-ranks x --groups)"
    return f"A step has {prompts}, in passes of {tokens:,} tokens."


async def _launch(launcher: Launcher, placed: Plan, *, url: str | None, run: str, out: Path) -> None:
    """Run Redis if there is no `url`, the workers, and this command in each rank."""
    shared = {"OMP_NUM_THREADS": str(placed.rank_threads)} if placed.rank_threads else {}
    shared |= {variable_name("redis"): url} if url else {}
    arguments = _without_secrets(sys.argv[1:])
    ranks = [replace(one, flags=arguments, variables={**one.variables, **shared}) for one in placed.ranks]

    async def work() -> None:
        if placed.workers_load_first:
            await supervisor.ready()
        ready = asyncio.create_task(supervisor.ready())  # from then on, a worker that fails is restarted
        try:
            await supervisor.run_ranks(ranks, (out / "checkpoint").resolve)
        finally:
            await cancel(ready)

    async with redis_or_private(url, launcher.address) as url:
        supervisor = Supervisor(url, run, placed.workers, launcher=launcher)
        await supervisor.run(work())


def _without_secrets(arguments: list[str]) -> list[str]:
    """Leave out the flags that may hold a password, since anyone can read a rank's command line."""
    secret = {"--redis", *(flag_name(name) for name, option in OPTIONS.items() if option.secret)}
    pairs = zip(["", *arguments], arguments, strict=False)
    return [one for before, one in pairs if before not in secret and one.partition("=")[0] not in secret]


def _refuse_pipes(*files: str | Path | None) -> None:
    for name in map(str, filter(None, files)):
        if name == "-" or name.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/")) or Path(name).is_fifo():
            raise InvalidRequest(f"each rank reads {name}, so it must be a file; or give --trainer-ranks 1")


def _refuse_flags(
    options: TrainOptions, command_line: flags.CommandLine, *, has_teachers: bool, is_sums: bool
) -> None:
    """Refuse the flags that others contradict, or leave without effect."""
    if options.minibatches > options.groups:
        raise InvalidRequest("--minibatches is more than --groups, and each needs a group")
    if options.train_towers and options.lora_rank:
        raise InvalidRequest("--train-towers does not work with --lora-rank, which trains only an adapter")
    if not has_teachers:
        command_line.refuse(["teacher_weight", "score_top_logprobs"], "there is no --teacher")
    if not options.lora_rank:
        command_line.refuse(["lora_alpha"], "there is no --lora-rank")
    if options.importance == "none":
        command_line.refuse(["importance_cap"], "--importance is none")
    if not options.overlong_buffer:
        command_line.refuse(["overlong_penalty"], "there is no --overlong-buffer")
    if options.objective == "cispo":
        command_line.refuse(["clip_low"], "cispo only caps a token's weight")
    if options.skip_uniform_on and not options.skip_uniform:
        command_line.refuse(["skip_uniform"], "--skip-uniform-on drops groups all the same")
    if is_sums:
        command_line.refuse(["system", "system_column"], "the sums have a system message of their own")
    if is_sums and not options.eval:
        command_line.refuse(["prompt_column", "encoding"], "there is no prompt file")
