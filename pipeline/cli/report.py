"""`rollstream report`: the metrics of one output, or of several side by side."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.cells import cell_len

from pipeline.cli import flags, terminal
from pipeline.outputs.reading import read_outcomes
from pipeline.protocol.errors import InvalidRequest
from pipeline.stats.summary import Comparison, Difference, PassMark, Report, ResultsById, Summary

_Parts = defaultdict[str | None, tuple[Summary, ResultsById]]  # of a file, by the value of the column `--by`


@dataclass(frozen=True)
class _Column:
    file: str
    value: str | None
    report: Report
    comparison: Comparison | None  # with the first file


def report(
    files: Annotated[
        list[str], typer.Argument(metavar="OUT...", help="Outputs of run: JSONL, Parquet or -.")
    ],
    pass_reward: Annotated[
        str | None, typer.Option(metavar="NAME", help="The part of the reward that decides a pass.")
    ] = None,
    pass_threshold: Annotated[
        float | None, typer.Option(help="The least reward that passes. Default: 1.")
    ] = None,
    k: Annotated[
        list[int] | None,
        typer.Option("-k", min=1, help="The k of pass@k. Repeatable. Default: the powers of two, and n."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Split by `task`, or by a column of the input.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Sum up and compare outputs. It prints pass@k, rewards, lengths and errors, and each output's
    difference from the first.
    """
    if pass_threshold is not None and not math.isfinite(pass_threshold):
        raise InvalidRequest("--pass-threshold: expected a finite number")
    mark = PassMark(pass_reward, pass_threshold)
    by_file = [_read_parts(file, by, mark, keep_ids=len(files) > 1) for file in files]
    values = sorted({value for parts in by_file for value in parts} or {None}, key=_in_order)
    tables = [list(_columns(files, by_file, value, k or [])) for value in values]
    columns = [column for table in tables for column in table]
    parts = _union(column.report.rewards for column in columns)
    if pass_reward is not None and pass_reward not in parts:
        raise InvalidRequest(
            f"--pass-reward: no reward is named {pass_reward!r}; found: {', '.join(parts) or 'none'}"
        )
    if as_json:
        for column in columns:
            part = {"by": by, "value": column.value} if by else {}
            difference = {"difference": column.comparison.model_dump()} if column.comparison else {}
            print(json.dumps({"file": column.file, **part, **column.report.model_dump(), **difference}))
    elif by and len(files) == 1:
        print(_aligned([[by, *map(_label, values)], *_table(columns)]))
    else:
        titles = [f"{by} {_label(value)}" if by else "" for value in values]
        texts = (_aligned([[title, *files], *_table(one)]) for title, one in zip(titles, tables, strict=True))
        print("\n\n".join(texts))
    for column in columns:
        where = f"{column.file}, {by} {_label(column.value)}" if by else column.file
        for note in _notes(column, k or [], pass_reward):
            terminal.say(_one_line(f"{where}: {note}"))


def _read_parts(file: str, by: str | None, mark: PassMark, *, keep_ids: bool) -> _Parts:
    parts: _Parts = defaultdict(lambda: (Summary(mark), ResultsById(mark)))
    names: dict[str, None] = {}
    for outcome in read_outcomes(file):
        cell = outcome.meta.get(by) if by else None
        summary, results = parts[
            cell if cell is None or isinstance(cell, str) else json.dumps(cell, default=str)
        ]
        summary.add(outcome)
        if keep_ids:
            results.add(outcome)
        if by and by not in names:
            names |= dict.fromkeys(outcome.meta)
    if by and parts and by not in names:
        raise InvalidRequest(
            f"--by: {file} has no column {by!r}; found: {', '.join(list(names)[:40]) or 'none'}"
        )
    return parts


def _columns(files: list[str], by_file: list[_Parts], value: str | None, ks: list[int]) -> Iterator[_Column]:
    """Yield each file's metrics for the rows with this value, and compare them with the first file's."""
    (summary, first_results), *others = (parts[value] for parts in by_file)
    first = summary.report(ks)
    yield _Column(files[0], value, first, None)
    for file, (summary, results) in zip(files[1:], others, strict=True):
        metrics = summary.report(ks)
        yield _Column(file, value, metrics, results.minus(first_results, metrics, first))


def _in_order(value: str | None) -> tuple[bool, str]:
    """Sort level 2 before level 10, and the rows without a value last."""
    return value is None, re.sub("[0-9]+", lambda number: number[0].zfill(20), value or "")


def _label(value: str | None) -> str:
    return "(none)" if value is None else value


def _table(columns: list[_Column]) -> Iterator[list[str]]:
    """Yield the lines of the table, each as a label and a cell for each column. Empty lines are left out."""
    reports = [column.report for column in columns]

    def line(label: str, cell: Callable[..., str | None], *arguments: str) -> Iterator[list[str]]:
        cells = [cell(one, *arguments) for one in reports]
        if any(cells):
            yield [label, *(text or "-" for text in cells)]

    yield from line("rows", lambda one: f"{one.rows:,}")
    yield from line("failed rows", lambda one: f"{one.failed:,}")
    for code in _union(one.failed_by_code for one in reports):
        yield from line(f"  {code}", lambda one, code: f"{one.failed_by_code.get(code, 0):,}", code)
    yield from line("samples", lambda one: f"{one.samples:,}")
    yield from line("  reward errors", lambda one: f"{one.reward_errors:,}" if one.reward_errors else None)
    yield from line(
        "  failed episodes", lambda one: f"{one.failed_episodes:,}" if one.failed_episodes else None
    )
    yield from line("mean reward", lambda one: _number(one.mean_reward, ".3f"))
    for name in _union(one.rewards for one in reports):
        yield from line(f"  {name}", lambda one, name: _number(one.rewards.get(name), ".3f"), name)
    yield from line("a pass is", lambda one: one.pass_mark)
    for k in sorted(_union(one.pass_at for one in reports), key=int):
        yield from line(f"pass@{k}", _pass_at, k)
    yield from line("mean length", lambda one: one.length and f"{one.length.mean:,.1f}")
    yield from line("  median, p95, max", _length_quantiles)
    yield from line("truncated", lambda one: _number(one.truncated, ".1%"))
    yield from line("policy versions", lambda one: version_range(one) if one.versions else None)
    yield from _difference_lines([column.comparison for column in columns[1:] if column.comparison])


def _difference_lines(comparisons: list[Comparison]) -> Iterator[list[str]]:
    if not any(one.shared_ids for one in comparisons):
        return
    yield ["minus the first", "", *(f"{one.shared_ids:,} shared ids" for one in comparisons)]
    yield ["  mean reward", "", *(_difference(one.mean_reward, one.shared_ids) for one in comparisons)]
    for k in sorted(_union(one.pass_at for one in comparisons), key=int):
        yield [f"  pass@{k}", "", *(_difference(one.pass_at.get(k), one.shared_ids) for one in comparisons)]


def _notes(column: _Column, ks: list[int], pass_reward: str | None) -> Iterator[str]:
    """Yield what a reader must know before trusting a file's metrics."""
    metrics = column.report
    if not metrics.rows:
        yield "it has no rows"
    elif metrics.pass_mark:
        if metrics.failed or metrics.reward_errors or metrics.failed_episodes:
            yield "failed rows and samples count as no pass, and the mean reward leaves them out"
        for k in sorted(k for k in set(ks) if str(k) not in metrics.pass_at):
            yield f"no pass@{k}, as no prompt has {k} samples"
    elif pass_reward is not None:
        yield f"no pass@k, as no sample's reward has a part named {pass_reward!r}"
    elif metrics.ungraded == metrics.samples:
        yield "no pass@k, as no sample has a reward"
    else:
        yield "no pass@k, as the reward has several parts; give --pass-reward NAME or --pass-threshold"
    if comparison := column.comparison:
        if not comparison.shared_ids:
            yield "it is not compared with the first file, as they share no id"
        if comparison.other_prompts:
            yield f"{comparison.other_prompts:,} of the shared ids have another prompt in the first file"
        if comparison.repeated_ids:
            yield f"the comparison leaves out {comparison.repeated_ids:,} ids that are repeated"


def short_form(metrics: Report) -> Iterator[str]:
    """Yield the phrases with which `run` ends."""
    if metrics.truncated:
        yield f"{metrics.truncated:.1%} truncated"
    if set(metrics.versions) - {"0"}:  # version 0 is the model as it was loaded
        yield f"policy version{'s' if len(metrics.versions) > 1 else ''} {version_range(metrics)}"
    if metrics.mean_reward is not None:
        parts = ", ".join(f"{name} {mean:.3f}" for name, mean in metrics.rewards.items())
        yield f"mean reward {metrics.mean_reward:.3f}" + (f" ({parts})" if len(metrics.rewards) > 1 else "")
    if metrics.reward_errors:
        yield f"the reward failed on {metrics.reward_errors:,} samples"
    if metrics.failed_episodes:
        yield f"{metrics.failed_episodes:,} episodes failed"
    if ks := list(metrics.pass_at):
        rates = ", ".join(f"pass@{k} {_pass_at(metrics, k)}" for k in dict.fromkeys([ks[0], ks[-1]]))
        yield f"{rates} for {metrics.pass_mark}"


def version_range(metrics: Report) -> str:
    first, *later = metrics.versions
    return f"{first} to {later[-1]}" if later else first


def _pass_at(metrics: Report, k: str) -> str | None:
    if k not in metrics.pass_at:
        return None
    spread = _spread(metrics.pass_at_stderr[k], metrics.pass_at_prompts[k], metrics.rows)
    return f"{metrics.pass_at[k]:.3f}{spread}"


def _difference(difference: Difference | None, shared_ids: int) -> str:
    if difference is None:
        return "-"
    return f"{difference.mean:+.3f}{_spread(difference.stderr, difference.prompts, shared_ids)}"


def _spread(stderr: float | None, prompts: int, all_prompts: int) -> str:
    """Format a standard error, and the number of prompts if some were left out."""
    text = "" if stderr is None else f" ± {stderr:.3f}"
    return text if prompts == all_prompts else f"{text} ({prompts:,} of {all_prompts:,} prompts)"


def _length_quantiles(metrics: Report) -> str | None:
    length = metrics.length
    return f"{length.median}, {length.p95}, {length.max}" if length else None


def _number(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def _union(names: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for some in names for name in some))


def _one_line(text: str) -> str:
    """Escape what a file's or a reward's name could do to the terminal, or to the table."""
    return terminal.printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _aligned(lines: list[list[str]]) -> str:
    lines = [[_one_line(cell) for cell in line] for line in lines]
    widths = [max(map(cell_len, cells)) + 3 for cells in zip(*lines, strict=True)]
    padded = (
        "".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        for line in lines
    )
    return "\n".join(line.rstrip() for line in padded)
