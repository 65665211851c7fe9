"""A mapping whose memory use does not grow with its size."""

import json
import sqlite3
import weakref
from typing import Any


class DiskIndex:
    """Maps JSON values to JSON values, in a temporary SQLite database that spills to disk beyond a few megabytes."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # the finalizer may run on any thread
        self._database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")
        weakref.finalize(self, self._database.close)

    def __setitem__(self, key: object, value: object) -> None:
        self._database.execute("REPLACE INTO entries VALUES (?, ?)", (json.dumps(key), json.dumps(value)))

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: object) -> Any:
        """Return the value of `key`, or `None`."""
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", (json.dumps(key),)).fetchone()
        return row and json.loads(row[0])

    def insert(self, key: object, value: object = True) -> Any:
        """Return the value of `key` if it has one. Otherwise store `value`, and return `None`."""
        if (existing := self.get(key)) is None:
            self[key] = value
        return existing
