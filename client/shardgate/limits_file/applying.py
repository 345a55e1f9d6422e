"""Making a plan's changes. Each is atomic, so a run that stops can be planned and run again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Final

from .._admin.admin import Admin
from .._policy.documents import Scope, Subject
from .planning import Change, LimitsChange

_AT_ONCE: Final = 8


def apply_changes(
    admin: Admin, changes: Sequence[Change], on_done: Callable[[], object] = lambda: None
) -> None:
    def make(some: list[Change]) -> None:
        for change in some:
            _make(admin, change)
            on_done()

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for _, stage in groupby(changes, _stage):
            # An entity's levels share an item, so they would only contend.
            by_item: dict[Subject, list[Change]] = defaultdict(list)
            for change in stage:
                resource = change.resource if isinstance(change, LimitsChange) else None
                by_item[Scope(change.entity_id, resource).subject].append(change)
            list(pool.map(make, by_item.values()))  # an error or an interrupt cancels the rest


def _stage(change: Change) -> object:
    """Neighbours in a plan that agree on this do not depend on each other."""
    return None if isinstance(change, LimitsChange) else (change.depth, change.after is None)


def _make(admin: Admin, change: Change) -> None:
    if isinstance(change, LimitsChange):
        if change.after:
            admin.set_limits(change.after.values(), change.entity_id, change.resource)
        else:
            admin.delete_limits(change.entity_id, change.resource)
    elif change.after is None:
        admin.delete_entity(change.entity_id)
    elif change.before is None:
        admin.create_entity(change.entity_id, change.after.parent_id, change.after.cascade)
    else:
        admin.move_entity(change.entity_id, change.after.parent_id, cascade=change.after.cascade)
