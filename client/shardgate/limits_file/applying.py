"""Making a plan's changes. Each is atomic, so a run that stops can be planned and run again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Final

from .._admin.admin import Admin, store_planned_limits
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
        scope = Scope(change.entity_id, change.resource)
        if change.before.keys() <= change.after.keys():
            # Only what differs, so that what others have set since the plan stands.
            differing = [x for x in change.after.values() if x != change.before.get(x.name)]
            store_planned_limits(admin, scope, differing, merge=True)
        else:
            store_planned_limits(admin, scope, change.after.values(), merge=False)
    elif change.after is None:
        admin.delete_entity(change.entity_id)
    elif change.before is None:
        admin.create_entity(change.entity_id, change.after.parent_id, change.after.cascade)
    else:
        admin.move_entity(change.entity_id, change.after.parent_id, cascade=change.after.cascade)
