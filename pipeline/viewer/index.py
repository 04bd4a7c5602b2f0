"""Sorts, filters and searches the groups that were read, in a temporary SQLite database on disk."""

import json
import sqlite3

from pipeline.protocol.codec import encodable
from pipeline.stats.tally import Tally
from pipeline.viewer.table import Outcome, Place, TableQuery, TableRow

# `groups` is narrow, so that a sort reads little. `part` names the file that a group came from.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA foreign_keys = ON;
CREATE TABLE groups (
    number INTEGER PRIMARY KEY, key TEXT UNIQUE, part TEXT, series TEXT, position REAL, id TEXT,
    reward REAL, best REAL, version REAL, problem TEXT, tags TEXT, metrics TEXT
);
CREATE INDEX by_position ON groups (position);
CREATE INDEX by_part ON groups (part);
CREATE TABLE rows (number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, json TEXT);
CREATE TABLE texts (number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, text TEXT);
CREATE TABLE copies (number INTEGER PRIMARY KEY REFERENCES groups ON DELETE CASCADE, data BLOB);
"""
_CONDITIONS = {
    "series": "series = :series",
    "start": "position >= :start",
    "end": "position <= :end",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "version": "instr(tags, ' ' || :version || ' ')",
    "finish": "instr(tags, ' ' || :finish || ' ')",
    "problem": "(problem = :problem OR :problem = 'any' AND problem IN ('failed', 'samples'))",
    "text": "(SELECT instr(text, :text) FROM texts WHERE texts.number = groups.number)",
}
_SORT_COLUMNS = ("position", "id", "reward", "best", "version")
_SORT_METRIC = "(SELECT value FROM json_each(metrics) AS metric WHERE metric.key = :sort)"


class GroupIndex:
    """Holds a table row and the searchable text of each group. Its memory does not grow with them."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # deleted when the process ends
        self._database.executescript(_SCHEMA)

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM groups").fetchone()[0]

    @property
    def size(self) -> int:
        """The bytes that it uses on disk."""
        pages = "SELECT (page_count - freelist_count) * page_size FROM "
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return self._database.execute(pages + pragmas).fetchone()[0]

    def add(self, outcome: Outcome, place: Place, *, part: str = "", copy: bytes | None = None) -> Tally:
        """Index a group, and return its tally. A `copy` is kept for a source that cannot read it again."""
        tally = Tally.of([outcome.result])
        row = TableRow.of(outcome, place, tally)
        columns = {
            **vars(place),
            "part": part,
            "id": row.id,
            "reward": row.metrics.get("reward"),
            "best": max(row.rewards, default=None),
            "version": float(row.versions[0]) if row.versions else None,
            "problem": row.problem or "none",
            "tags": f" {' '.join(map(str, [*row.versions, *row.finish_reasons]))} ",
            "metrics": json.dumps(row.metrics),
        }
        execute = self._database.execute
        insert = f"INSERT INTO groups ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
        number = execute(insert, columns).lastrowid
        execute("INSERT INTO rows VALUES (?, ?)", (number, row.model_dump_json()))
        execute("INSERT INTO texts VALUES (?, ?)", (number, _searchable("\n".join(outcome.texts()))))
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

    def page(self, query: TableQuery) -> tuple[list[TableRow], int]:
        """Return the rows of the query's page, and how many rows match in all."""
        values = {**vars(query), "text": _searchable(query.text) if query.text else None}
        where = " AND ".join(sql for name, sql in _CONDITIONS.items() if values[name] is not None) or "1"
        sort = query.sort if query.sort in _SORT_COLUMNS else _SORT_METRIC
        execute = self._database.execute
        # The filters run once, because a search reads all the text.
        execute("DROP TABLE IF EXISTS matches")
        execute(f"CREATE TABLE matches AS SELECT number, {sort} AS value FROM groups WHERE {where}", values)
        numbers = execute(
            f"SELECT number FROM matches ORDER BY value {query.order} NULLS LAST, number {query.order} "
            "LIMIT :limit OFFSET :offset",
            values,
        ).fetchall()
        rows = [execute("SELECT json FROM rows WHERE number = ?", number).fetchone() for number in numbers]
        total = execute("SELECT count(*) FROM matches").fetchone()[0]
        return [TableRow.model_validate_json(row) for (row,) in rows], total


def _searchable(text: str) -> str:
    return encodable(text).casefold()
