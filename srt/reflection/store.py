"""What outlives a process: every reply, each run's count of calls, and the work that it has asked for."""

import json
import sqlite3
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

from srt.reflection.protocol import Reply, Verdict

# The statements that lead from each format to the next, starting with an empty file.
_MIGRATIONS = (
    (
        "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, text TEXT, status TEXT, tokens INTEGER)",
        "CREATE TABLE IF NOT EXISTS spending (run TEXT PRIMARY KEY, calls INTEGER, tokens INTEGER)",
        "CREATE TABLE IF NOT EXISTS jobs (run TEXT, number INTEGER, job TEXT, PRIMARY KEY (run, number))",
    ),
    (
        "ALTER TABLE spending ADD COLUMN input_tokens INTEGER DEFAULT 0",
        "ALTER TABLE spending ADD COLUMN output_tokens INTEGER DEFAULT 0",
        "DELETE FROM replies WHERE status = 'empty'",
    ),
)
FORMAT_VERSION = len(_MIGRATIONS)
_LEDGER = ("calls", "tokens", "input_tokens", "output_tokens")


class Store:
    """Safe to use from several threads. Each write is committed before it returns."""

    def __init__(self, path: Path, run: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.run, self._lock = run, Lock()
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)
        self._migrate(path)
        # Without a sync for each write, a power cut can lose the last replies, but a killed process can't.
        self._database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;")
        self._execute("INSERT OR IGNORE INTO spending (run, calls, tokens) VALUES (?, 0, 0)", run)

    def reply(self, key: str) -> Reply | None:
        for text, status, tokens in self._execute("SELECT text, status, tokens FROM replies WHERE key = ?", key):
            return Reply(json.loads(text), Verdict(status), tokens, cached=True)
        return None

    def save_reply(self, key: str, reply: Reply) -> None:
        """Count its tokens, and keep it unless asking again could do better."""
        if not reply.status.is_transient:
            values = (key, json.dumps(reply.text), reply.status, reply.tokens)
            self._execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)", *values)
        self._execute(
            "UPDATE spending SET tokens = tokens + ?, input_tokens = input_tokens + ?, "
            "output_tokens = output_tokens + ? WHERE run = ?",
            *(reply.tokens, reply.input_tokens, reply.output_tokens, self.run),
        )

    def charge_call(self, budget: int) -> bool:
        """Count a call before it is made, so that not even a crash can take a run over its budget."""
        return bool(
            self._execute(
                "UPDATE spending SET calls = calls + 1 WHERE run = ? AND calls < ? RETURNING 1", self.run, budget
            )
        )

    def refund_call(self) -> None:
        self._execute("UPDATE spending SET calls = calls - 1 WHERE run = ?", self.run)

    def ledger(self) -> dict[str, int]:
        """The run's calls and tokens, by name."""
        (totals,) = self._execute(f"SELECT {', '.join(_LEDGER)} FROM spending WHERE run = ?", self.run)
        return dict(zip(_LEDGER, totals, strict=True))

    def spending(self) -> tuple[int, int]:
        """Calls and tokens."""
        return self._execute("SELECT calls, tokens FROM spending WHERE run = ?", self.run)[0]

    def jobs(self) -> list[dict[str, Any]]:
        return [
            json.loads(job) for (job,) in self._execute("SELECT job FROM jobs WHERE run = ? ORDER BY number", self.run)
        ]

    def save_job(self, number: int, job: dict[str, Any]) -> None:
        self._execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?)", self.run, number, json.dumps(job, default=str))

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _migrate(self, path: Path) -> None:
        with self._database:  # one transaction, since another run may be opening the same file
            self._execute("BEGIN IMMEDIATE")
            ((version,),) = self._execute("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} was written by a newer srt (format {version}). Upgrade, or name another file."
                )
            for statement in chain(*_MIGRATIONS[version:]):
                self._execute(statement)
            self._execute(f"PRAGMA user_version={FORMAT_VERSION}")

    def _execute(self, statement: str, *values: str | int) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
