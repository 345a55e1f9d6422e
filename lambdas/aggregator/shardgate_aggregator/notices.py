"""What readers of usage need to know of a namespace: its resources, and how long usage is kept."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from shardgate_core import usage
from shardgate_core.keys import Item
from shardgate_core.state import HOUR_MS

from .batch import Batch

_MOST_REMEMBERED: Final = 50_000


class Notice(NamedTuple):
    name: tuple[object, ...]  # the same for as long as the item need not be written again
    item: Item
    first_position: int  # of the records that call for it


class Notices:
    """Lives as long as the Lambda, so that each is written about once a day."""

    def __init__(self) -> None:
        self._written: set[tuple[object, ...]] = set()

    def due(self, batch: Batch, now_ms: int) -> list[Notice]:
        due: dict[tuple[object, ...], Notice] = {}
        for notice in _notices_of(batch, now_ms):
            if notice.name not in self._written:
                due.setdefault(notice.name, notice)
        return list(due.values())

    def mark_written(self, notice: Notice) -> None:
        if len(self._written) >= _MOST_REMEMBERED:
            self._written.clear()
        self._written.add(notice.name)


def _notices_of(batch: Batch, now_ms: int) -> Iterator[Notice]:
    days, today = batch.retention_days, now_ms // (24 * HOUR_MS)
    for key, bucket in batch.buckets.items():
        name = key.namespace, key.resource, today, days
        yield Notice(name, usage.resource_item(key, now_ms, days), bucket.first_position)
        if bucket.snapshots:
            item = usage.retention_item(key.namespace, days)
            yield Notice((key.namespace, days), item, bucket.first_position)
