"""The groups and the metrics of each training step, as files in a training folder.

A step's file is `step-N.jsonl`. With several ranks, the later ones write `step-N.1.jsonl` and so on.

Steps share their images. A hidden list beside each file names those that it needs, so that the images of a
deleted step are found without reading the other steps. Another hidden list says where each prompt's rows lie,
so that one prompt is followed through a run without reading all of it.
"""

import errno
import fcntl
import itertools
import json
import logging
import math
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.image_folder import HASH, ImageFolder
from pipeline.outputs.jsonl import replacing
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.messages import Failure, Group
from pipeline.rows import Fields, encode_row, is_output_row, plain_row, prompt_key
from pipeline.stats.tally import Tally

log = logging.getLogger(__name__)

# In a training folder
ROLLOUTS = "rollouts"
EVALUATIONS = "eval"
METRICS = "metrics.jsonl"
EVALUATION_METRICS = "eval_metrics.jsonl"
BATCHES = "batches.jsonl"  # in place of METRICS, for a trainer of the user's own
CHECKPOINT = "checkpoint"
CHECKPOINT_STATE = "rollstream.json"  # within a checkpoint
LOCK = ".lock"  # held for as long as `rollstream train` runs

_STEP_FILE = re.compile(r"step-([0-9]+)(\.[0-9]+)?\.jsonl")
_IMAGE_LISTS = ".step-*.images"
_BUFFER_BYTES = 1 << 20
_MEASURE_SECONDS = 60  # a folder may have many thousand files


class StepMetrics(BaseModel, extra="allow"):
    """One line of a metrics file, of any release. A line holds only the fields that its writer set.

    In `METRICS` it covers all ranks, with the first rank's times. In `BATCHES` it is one rank's batch.
    """

    step: int  # of an evaluation: how many steps the weights have had
    reward: float | None = None  # the mean over samples; None if only teachers judge them
    kl: float | None = None  # the mean over tokens
    entropy: float | None = None  # of the policy, likewise
    teacher_kl: dict[str, float] = {}  # the reverse KL to each teacher, as a mean over tokens
    staleness: int | None = None  # of the oldest group, in versions
    logprob_gap: float | None = None  # the largest difference between the trainer's logprob and the sampler's
    learning_rate: float | None = None
    grad_norm: float | None = None  # before clipping; None if it was not finite, and the step was skipped
    clip_fraction: float | None = None  # the share of tokens whose ratio was clipped
    changed: dict[str, list[Any]] = {}  # after a resume, the old and new value of each changed setting
    seconds_waited: float | None = None  # for the batch
    tokens: int | None = None
    tokens_per_second: float | None = None  # over the whole step
    trained: list[int] = []  # prompt numbers
    dropped: list[int] = []  # the numbers of the prompts that failed or were dropped
    seconds: float
    time: float | None = None  # when it ended, in seconds since the epoch
    metrics: dict[str, float] = {}  # as `Batch.metrics` or `Evaluation.metrics`
    tally: Tally = Tally()  # a batch has this in place of `metrics`, so that ranks can be merged
    # Of an evaluation
    version: int | None = None
    input: str | None = None  # the fingerprint of the prompt file
    problem: str | None = None  # the first failure or reward error

    def encode(self) -> bytes:
        return f"{json.dumps(self.model_dump(include=self.model_fields_set))}\n".encode()

    def append_to(self, path: Path) -> None:
        with path.open("ab") as file:
            file.write(self.encode())  # in one piece, as several ranks may append


def read_metrics(path: Path) -> tuple[list[StepMetrics], list[int]]:
    """Return a metrics file's lines, and the numbers of the damaged ones. A torn last line is neither."""
    lines, damaged = [], []
    with suppress(FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            try:
                lines.append(StepMetrics.model_validate(json.loads(line)))
            except (ValueError, RecursionError):
                if line.endswith("\n") and line.strip():
                    damaged.append(number)
    return lines, damaged


def metrics_up_to(path: Path, step: int | None) -> list[StepMetrics]:
    """Return the lines that a checkpoint at `step` holds, or without a checkpoint none."""
    if step is None:
        return []
    lines, damaged = read_metrics(path)
    if damaged:
        raise InvalidRequest(
            f"{path}: line {damaged[0]} is damaged, or not from `rollstream train`; move the file away"
        )
    return [line for line in lines if line.step <= step]


class BatchSaver:
    """Saves a trainer's batches as the steps that follow those in the folder."""

    def __init__(self, folder: Path) -> None:
        try:
            (folder / ROLLOUTS).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequest(f"save_to: cannot write {folder}: {error.strerror}") from None
        self._folder = folder
        self._rollouts = RolloutWriter(folder)
        self._step = _last_step(folder)
        self._saved_at = time.monotonic()

    def save(self, outcomes: Sequence[Group | Failure], *, staleness: int | None) -> None:
        """Write a batch and its metrics."""
        now = time.monotonic()
        self._step += 1
        line = StepMetrics(
            step=self._step, seconds=now - self._saved_at, staleness=staleness, tally=Tally.of(outcomes)
        )
        self._saved_at = now
        self._rollouts.write(self._step, outcomes)
        with suppress(OSError):
            line.append_to(self._folder / BATCHES)


class RolloutWriter:
    """Writes one rank's part of each step, while the disk has more room left than the rollouts take."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / ROLLOUTS
        self._bytes = 0
        self._measured_at = -math.inf

    def write(self, step: int, outcomes: Sequence[Group | Failure]) -> None:
        """If that fails, it warns and leaves no file, so that training goes on."""
        try:
            self._folder.mkdir(exist_ok=True)
            self._check_room()
            path = _create(self._folder, step)
            try:
                save_images(path, dict(item for outcome in outcomes for item in outcome.image_files.items()))
                _write_rows(path, map(_row, outcomes))
            except OSError:
                path.unlink()
                raise
        except OSError as error:
            log.warning("the rollouts of step %d are not saved in %s: %s", step, self._folder, error.strerror)

    def _check_room(self) -> None:
        """Raise `OSError` before the rollouts take the room that checkpoints and weights need."""
        if time.monotonic() - self._measured_at > _MEASURE_SECONDS:
            _delete_unused_images(self._folder)
            paths = [*step_files(self._folder), *ImageFolder(self._folder).path.glob("*")]
            self._bytes = sum(map(_size, paths))
            self._measured_at = time.monotonic()
        disk = shutil.disk_usage(self._folder)
        if disk.total and disk.free < self._bytes:  # some network file systems tell no size
            raise OSError(errno.ENOSPC, "they take more room than the disk has left; delete old steps' files")


def _row(outcome: Group | Failure) -> Fields:
    if isinstance(outcome, Group):
        return outcome.row()
    return {**outcome.row(), **outcome.prompt_columns, "meta": outcome.meta}


def _write_rows(step_file: Path, rows: Iterable[Fields]) -> None:
    """Write the rows, and then the list of their prompts, whose last line is the size of the file."""
    entries = []
    with step_file.open("wb") as file:
        for row in rows:
            entries.append(_prompt_entry(row, file.tell()))
            file.write(encode_row(row, compact=True))  # the trainer waits
        _prompt_list(step_file).write_text(f"{''.join(entries)}{file.tell()}\n")


def prompt_entries(step_file: Path) -> Iterator[str]:
    """Yield text that has a line for each row: its `prompt_key`, a space, and its offset in the file.

    Without a list that fits the file, it reads the rows, and parses only what comes before their samples.
    """
    with suppress(OSError, UnicodeError):
        listed = _prompt_list(step_file).read_text()
        if listed.endswith(f"\n{step_file.stat().st_size}\n"):
            yield listed
            return
    offset = 0
    with step_file.open("rb", buffering=_BUFFER_BYTES) as file:
        for line in file:
            for text in (line[: line.find(b'"samples":')] + b'"samples":[]}', line):
                with suppress(ValueError, RecursionError, InvalidRequest):
                    if is_output_row(row := json.loads(text)):
                        yield _prompt_entry(plain_row(row), offset)
                        break
            offset += len(line)


def _prompt_entry(row: Fields, offset: int) -> str:
    return f"{prompt_key(row)} {offset}\n"


def _prompt_list(step_file: Path) -> Path:
    return step_file.with_name(f".{step_file.name}.prompts")


def rank_of(step_file: Path) -> int:
    return int(step_file.stem.partition(".")[2] or 0)


def step_files(folder: Path) -> dict[Path, int]:
    """Return the step of each such file in `folder`."""
    matches = {path: _STEP_FILE.fullmatch(path.name) for path in folder.glob("step-*")}
    return {path: int(match[1]) for path, match in matches.items() if match}


def discard(folder: Path, *, after: int | None) -> None:
    """Delete the groups and the metrics that a checkpoint at this step does not hold, or with None all."""
    for subfolder, metrics in (ROLLOUTS, folder / METRICS), (EVALUATIONS, folder / EVALUATION_METRICS):
        if metrics.exists():
            with replacing(metrics.resolve()) as temporary:
                temporary.write_bytes(b"".join(line.encode() for line in metrics_up_to(metrics, after)))
        for path, step in step_files(folder / subfolder).items():
            if after is None or step > after:
                path.unlink()
                _prompt_list(path).unlink(missing_ok=True)
        _delete_unused_images(folder / subfolder)


def save_images(step_file: Path, files: ImageFiles) -> None:
    """Save the images that a step's rows will name."""
    if files:
        with _locked(step_file.parent), _image_list(step_file).open("a") as file:
            file.write("".join(f"\n{hash}" for hash in files))
        ImageFolder(step_file.parent).add(files)


def _delete_unused_images(folder: Path) -> None:
    """Delete the images that only steps which are gone had."""
    if not any(folder.glob(_IMAGE_LISTS)):
        return
    with _locked(folder):
        kept = {_image_list(path) for path in step_files(folder)}
        lists = set(folder.glob(_IMAGE_LISTS))
        if unused := {hash for path in lists - kept for hash in HASH.findall(path.read_text())}:
            for path in lists & kept:
                unused.difference_update(path.read_text().split())
        for path in [*(ImageFolder(folder).path / hash for hash in unused), *lists - kept]:
            path.unlink(missing_ok=True)


def _image_list(step_file: Path) -> Path:
    return step_file.with_name(f".{step_file.name}.images")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock a folder's images, so that no rank deletes one while another adds it to a step."""
    with (folder / ".images.lock").open("a") as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _last_step(folder: Path) -> int:
    """Return the last step that has files or metrics. The files may have been deleted."""
    numbers = list(step_files(folder / ROLLOUTS).values())
    with suppress(OSError):
        numbers += (line.step for line in read_metrics(folder / BATCHES)[0])
    return max(numbers, default=0)


def _create(folder: Path, step: int) -> Path:
    """Create an empty file under the first name for this step that no other rank has taken."""
    suffixes = itertools.chain([""], map(".{}".format, itertools.count(1)))
    while True:
        path = folder / f"step-{step}{next(suffixes)}.jsonl"
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
