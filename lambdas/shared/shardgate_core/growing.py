"""Raising a bucket's shard count: the flows that the client and the aggregator share."""

from . import demand, shards, transitions
from .effects import Flow, run_all
from .keys import BucketKey
from .shards import Written
from .state import BucketState
from .table import Table


def grow(
    table: Table, root: BucketState, hot_at_count: int, count: int, *, raise_hot: bool = False
) -> Flow[Written]:
    """Double shard 0 until it has `count`, because a shard was hot at `hot_at_count`.

    Of those who race for the first doubling, only the winner goes on. `applied` says that it won.
    """
    state: BucketState | None = root
    has_won = False
    while state is not None and state.family == root.family and state.shard_count < count:
        if not (has_won or demand.may_grow(state, hot_at_count, table.env.now_ms())):
            break
        try:
            written = yield from shards.split(table, state, raise_hot=raise_hot)
        except shards.HotKey:
            if has_won:
                break
            raise
        state, has_won = written.state, has_won or written.applied
    return Written(has_won, state)


def create_missing(table: Table, key: BucketKey) -> Flow[int]:
    """Split and create shards up to shard 0's count. Returns how many this call created."""

    def step(state: BucketState) -> Flow[int]:
        if state.is_stored:
            yield from shards.split(table, state)
            return 0
        return int((yield from shards.store(table, state, state)).applied)

    created, count = 0, 1
    while family := (yield from shards.read_family(table, key, count)):
        count = family[0].shard_count
        missing = [state for state in family.values() if not state.is_stored]
        behind = missing or [state for state in family.values() if state.shard_count < count]
        if not behind:
            yield from run_all([_forget_split(table, state) for state in family.values()])
            break
        created += sum((yield from run_all([step(state) for state in behind])))
    return created


def _forget_split(table: Table, donor: BucketState) -> Flow[None]:
    """Or a child that was deleted by hand would be made again, with its first tokens."""
    if donor.split_off is not None:
        yield from shards.store(table, donor, transitions.refill(donor, table.env.now_ms()))
