"""Timestamps that order the changes of a registry."""

from datetime import UTC, datetime, timedelta


def get_next_timestamp(previous: datetime | None) -> datetime:
    """Return the current time in UTC, or a time just after `previous` if this machine's clock is behind it."""
    now = datetime.now(UTC)
    return max(now, previous + timedelta(microseconds=1)) if previous else now
