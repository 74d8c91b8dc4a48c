"""What outlives a process: every reply, each run's count of calls, and the work that it has asked for."""

import json
import sqlite3
from pathlib import Path
from threading import Lock
from typing import Any

from srt.reflection.protocol import Reply, Verdict

FORMAT_VERSION = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, text TEXT, status TEXT, tokens INTEGER);
CREATE TABLE IF NOT EXISTS spending (run TEXT PRIMARY KEY, calls INTEGER, tokens INTEGER);
CREATE TABLE IF NOT EXISTS jobs (run TEXT, number INTEGER, job TEXT, PRIMARY KEY (run, number));
"""


class Store:
    """Safe to use from several threads. Each write is committed before it returns."""

    def __init__(self, path: Path, run: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.run, self._lock = run, Lock()
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)
        ((version,),) = self._execute("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer srt (format {version}). Upgrade, or name another file.")
        # Without a sync for each write, a power cut can lose the last replies, but a killed process can't.
        self._database.executescript(
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; {_TABLES} PRAGMA user_version={FORMAT_VERSION};"
        )
        self._execute("INSERT OR IGNORE INTO spending VALUES (?, 0, 0)", run)

    def reply(self, key: str) -> Reply | None:
        found = self._execute("SELECT text, status, tokens FROM replies WHERE key = ?", key)
        return next((Reply(json.loads(text), Verdict(how), tokens, cached=True) for text, how, tokens in found), None)

    def save_reply(self, key: str, reply: Reply) -> None:
        self._execute(
            "INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)",
            key,
            json.dumps(reply.text),
            reply.status,
            reply.tokens,
        )
        self._execute("UPDATE spending SET tokens = tokens + ? WHERE run = ?", reply.tokens, self.run)

    def charge_call(self, budget: int) -> bool:
        """Count a call before it is made, so that not even a crash can take a run over its budget."""
        return bool(
            self._execute(
                "UPDATE spending SET calls = calls + 1 WHERE run = ? AND calls < ? RETURNING 1", self.run, budget
            )
        )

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

    def _execute(self, statement: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
