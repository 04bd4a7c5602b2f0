"""Sorts, filters and searches the groups that were read, in a temporary SQLite database on disk."""

import json
import sqlite3
from collections import defaultdict
from typing import Any

from pipeline.protocol.codec import encodable
from pipeline.stats.tally import Tally
from pipeline.viewer.excerpts import Texts, abridged, search_term, told_apart
from pipeline.viewer.table import (
    Outcome,
    Page,
    Place,
    TableQuery,
    TableRow,
    error_of,
    sample_texts,
    versions_of,
)

# `groups` and `samples` are narrow, so that a sort reads little. `part` names the file that a group came
# from. `texts` has a row for each sample, and one without a sample for the rest of the group.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA foreign_keys = ON;
CREATE TABLE groups (
    number INTEGER PRIMARY KEY, key TEXT UNIQUE, part TEXT, series TEXT, position REAL, shard INTEGER,
    address INTEGER, id TEXT, prompt TEXT, task TEXT, reward REAL, best REAL, version REAL, problem TEXT,
    metrics TEXT
);
CREATE INDEX by_place ON groups (position, shard, address);
CREATE INDEX by_part ON groups (part);
CREATE INDEX by_prompt ON groups (prompt);
CREATE TABLE samples (
    number INTEGER REFERENCES groups ON DELETE CASCADE, sample INTEGER, reward REAL, finish TEXT,
    versions TEXT, has_error INTEGER, PRIMARY KEY (number, sample)
) WITHOUT ROWID;
CREATE TABLE texts (
    number INTEGER REFERENCES groups ON DELETE CASCADE, sample INTEGER, text TEXT, packed BLOB
);
CREATE INDEX by_sample ON texts (number, sample);
CREATE TABLE rows (number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, json TEXT);
CREATE TABLE copies (number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, data BLOB);
"""
_PLACE = "position, shard, address"
# Each condition holds if the query has the parameter of its name.
_OF_PLACE = {"series": "series = :series", "start": "position >= :start", "end": "position <= :end"}
_OF_GROUP = {
    **_OF_PLACE,
    "until": f"({_PLACE}) <= (:until_0, :until_1, :until_2)",
    "prompt": "prompt = :prompt",
    "task": "task = :task",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "group_problem": "(problem = :problem OR :problem = 'any' AND problem IN ('failed', 'samples'))",
}
_OF_SAMPLE = {
    "min_sample_reward": "samples.reward >= :min_sample_reward",
    "max_sample_reward": "samples.reward <= :max_sample_reward",
    "version": "instr(versions, ' ' || :version || ' ')",
    "finish": "finish = :finish",
    "sample_problem": "has_error",
}
_HAS_TEXT = "EXISTS (SELECT 1 FROM texts WHERE texts.number = groups.number AND {} AND instr(text, :text))"
_IN_ANY = _HAS_TEXT.format("1")
_IN_GROUP = _HAS_TEXT.format("texts.sample IS NULL")
_IN_SAMPLE = _HAS_TEXT.format("texts.sample = samples.sample")
_SORT_COLUMNS = ("position", "id", "reward", "best", "version")
_SORT_METRIC = "(SELECT value FROM json_each(metrics) AS metric WHERE metric.key = :sort)"


class GroupIndex:
    """Holds a table row and the searchable text of each group. Its memory does not grow with them."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # deleted when the process ends
        self._database.executescript(_SCHEMA)

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM groups").fetchone()[0]

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM groups WHERE key = ?", (key,)).fetchone())

    @property
    def size(self) -> int:
        """The bytes that it uses on disk."""
        pages = "SELECT (page_count - freelist_count) * page_size FROM "
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return self._database.execute(pages + pragmas).fetchone()[0]

    def add(self, outcome: Outcome, place: Place, *, part: str = "", copy: bytes | None = None) -> Tally:
        """Index a group unless it is there, and return its tally.

        A `copy` is kept for a source that cannot read it again.
        """
        tally = Tally.of([outcome.result])
        if place.key in self:
            return tally
        row = TableRow.of(outcome, place, tally)
        columns = {
            "key": place.key,
            "part": part,
            "series": place.series,
            "position": place.position,
            "shard": place.order[0],
            "address": place.order[1],
            "id": row.id,
            "prompt": outcome.prompt_key,
            "task": encodable(str(outcome.result.meta.get("task", ""))),
            "reward": row.metrics.get("reward"),
            "best": max(row.rewards, default=None),
            "version": float(row.versions[0]) if row.versions else None,
            "problem": row.problem or "none",
            "metrics": json.dumps(row.metrics),
        }
        execute = self._database.execute
        insert = f"INSERT INTO groups ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
        number = execute(insert, columns).lastrowid
        execute("INSERT INTO rows VALUES (?, ?)", (number, row.model_dump_json(exclude_unset=True)))
        for index, sample in enumerate(outcome.samples):
            versions = f" {' '.join(map(str, versions_of(sample)))} "
            fields = sample.reward, sample.finish_reason, versions, bool(error_of(sample))
            execute("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?)", (number, index, *fields))
        for owner, texts in [(None, outcome.texts()), *enumerate(map(sample_texts, outcome.samples))]:
            execute(
                "INSERT INTO texts VALUES (?, ?, ?, ?)", (number, owner, texts.searchable(), texts.pack())
            )
        if copy is not None:
            execute("INSERT INTO copies VALUES (?, ?)", (number, copy))
        return tally

    def copy(self, key: str) -> bytes | None:
        select = "SELECT data FROM groups JOIN copies USING (number) WHERE key = ?"
        found = self._database.execute(select, (key,)).fetchone()
        return found[0] if found else None

    def remove(self, key: str) -> None:
        self._database.execute("DELETE FROM groups WHERE key = ?", (key,))

    def remove_part(self, part: str) -> None:
        self._database.execute("DELETE FROM groups WHERE part = ?", (part,))

    def page(self, query: TableQuery) -> Page:
        """Return the page that a query asks for."""
        matches = _Matches(self._database, query)
        offset, total = matches.count_up_to_cursor() + query.offset, matches.count()
        found = matches.sorted(offset, query.limit)
        before = matches.sorted(offset - query.limit - 1, 1) if offset > query.limit else []
        return Page(
            rows=matches.rows([number for number, *_ in found]),
            offset=offset,
            total=total,
            indexed=len(self),
            previous=_parameter(before[0][1:]) if before else None,
            next=_parameter(found[-1][1:]) if offset + query.limit < total else None,
            until=_parameter(matches.last_place()) if total else None,
            is_kept=matches.is_kept(),
            means=matches.means() if query.prompt else {},
        )


class _Matches:
    """The groups that match a query. The filters run once, because a search reads all the text."""

    def __init__(self, database: sqlite3.Connection, query: TableQuery) -> None:
        self._database = database
        self._query = query
        self._values = {
            **vars(query),
            "text": search_term(query.text or "") or None,
            "sample_problem" if query.problem == "samples" else "group_problem": query.problem,
            **{f"after_{index}": value for index, value in enumerate(query.after or ())},
            **{f"until_{index}": value for index, value in enumerate(query.until or ())},
        }
        self._of_sample = self._conditions(_OF_SAMPLE)
        where = self._conditions(_OF_GROUP)
        if self._of_sample:
            text = [f"({_IN_GROUP} OR {_IN_SAMPLE})"] if self._values["text"] else []
            same = _all(["samples.number = groups.number", *self._of_sample, *text])
            where.append(f"EXISTS (SELECT 1 FROM samples WHERE {same})")
        elif self._values["text"]:
            where.append(_IN_ANY)
        sort = query.sort if query.sort in _SORT_COLUMNS else _SORT_METRIC
        self._run("DROP TABLE IF EXISTS matches")
        select = f"SELECT number, {sort} AS value, {_PLACE} FROM groups WHERE {_all(where)}"
        self._run(f"CREATE TABLE matches AS {select}")

    def count(self) -> int:
        return self._run("SELECT count(*) FROM matches")[0][0]

    def count_up_to_cursor(self) -> int:
        """Return how many are sorted no later than the query's `after`, which need not be among them."""
        if not self._query.after:
            return 0
        earlier = "<" if self._query.order == "asc" else ">"
        return self._run(
            f"SELECT count(*) FROM matches WHERE value {earlier} :after_0 "
            "OR value NOTNULL AND :after_0 ISNULL "
            f"OR value IS :after_0 AND ({_PLACE}) {earlier}= (:after_1, :after_2, :after_3)"
        )[0][0]

    def sorted(self, offset: int, limit: int) -> list[Any]:
        """Return the number, the value and the place of some. Places decide between equal values."""
        order = self._query.order
        return self._run(
            f"SELECT * FROM matches ORDER BY value {order} NULLS LAST, position {order}, shard {order}, "
            f"address {order} LIMIT {limit} OFFSET {offset}"
        )

    def last_place(self) -> tuple[Any, ...]:
        order = "position DESC, shard DESC, address DESC"
        return self._run(f"SELECT {_PLACE} FROM matches ORDER BY {order} LIMIT 1")[0]

    def is_kept(self) -> bool:
        return bool(self._run(f"SELECT 1 FROM groups WHERE {_all(self._conditions(_OF_PLACE))} LIMIT 1"))

    def means(self) -> dict[str, dict[float, dict[str, float]]]:
        """Return the means of the groups' metrics, by series and position."""
        means: dict[str, dict[float, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        for series, position, name, mean in self._run(
            "SELECT series, groups.position, json_each.key, avg(json_each.value) "
            "FROM matches JOIN groups USING (number), json_each(metrics) GROUP BY 1, 2, 3"
        ):
            means[series][position][name] = mean
        return means

    def rows(self, numbers: list[int]) -> list[TableRow]:
        texts = [self._texts(number, None) for number in numbers]
        prompts = [abridged(one.shown) for one in texts] if self._query.prompt else told_apart(texts)
        return list(map(self._row, numbers, texts, prompts))

    def _row(self, number: int, texts: Texts, prompt: str) -> TableRow:
        row = TableRow.model_validate_json(self._run(f"SELECT json FROM rows WHERE number = {number}")[0][0])
        row.prompt = prompt
        term = self._values["text"]
        row.match = texts.find(term) if term else None
        wanted = [*self._of_sample, _IN_SAMPLE] if term and not row.match else self._of_sample
        samples = self._run(
            f"SELECT sample, samples.reward FROM groups JOIN samples USING (number) WHERE number = {number} "
            f"AND {_all(wanted)} ORDER BY samples.reward DESC NULLS LAST, sample"
        )
        if samples:
            best = self._texts(number, samples[0][0])
            row.best = best.shown
            rewarded = [sample for sample, reward in samples if reward is not None]
            if self._query.prompt and len(rewarded) > 1:
                row.worst = self._texts(number, rewarded[-1]).shown
            if wanted:
                (row.sample, row.sample_reward), row.matching = samples[0], len(samples)
            if term and not row.match:
                row.match = best.find(term)
        return row

    def _texts(self, number: int, sample: int | None) -> Texts:
        select = "SELECT packed FROM texts WHERE number = ? AND sample IS ?"
        return Texts.unpack(self._database.execute(select, (number, sample)).fetchone()[0])

    def _conditions(self, by_parameter: dict[str, str]) -> list[str]:
        return [sql for name, sql in by_parameter.items() if self._values.get(name) is not None]

    def _run(self, sql: str) -> list[Any]:
        return self._database.execute(sql, self._values).fetchall()


def _all(conditions: list[str]) -> str:
    return " AND ".join(conditions) or "1"


def _parameter(values: tuple[Any, ...]) -> str:
    return json.dumps(values, separators=(",", ":"))
