"""A `Limit` as it is stored."""

from typing import Any

from shardgate_core.units import is_fine

from .limit import Limit
from .schedule import Window
from .validation import to_nano


def limit_to_json(limit: Limit) -> dict[str, Any]:
    fields = {**vars(limit), "schedule": [[w.when, w.amount, w.burst] for w in limit.schedule]}
    fields["alert_at"] = list(limit.alert_at)
    return {
        name: value
        for name, value in fields.items()
        if (value or name == "amount") and (name, value) != ("tz", "UTC")
    }


def limit_from_json(fields: dict[str, Any]) -> Limit:
    schedule = tuple(Window(*window) for window in fields.get("schedule", ()))
    return Limit(**{**fields, "schedule": schedule})


def needs_format_2(limit: Limit) -> bool:
    """Whether a release that knows only format 1 would misread it."""
    sizes = [limit.amount, limit.burst, *(n for w in limit.schedule for n in (w.amount, w.burst))]
    is_new = limit.measures or limit.shadow or limit.private or limit.alert_at or not limit.amount
    return bool(is_new or limit.hold_seconds) or any(
        is_fine(to_nano(size)) for size in sizes if size
    )
