"""Reading, storing and splitting shards: the flows that the client and the aggregator share.

A shard's own `shard_count` defines its share, so shards need not agree on the count. Raising shard
`i` from `c` to `2c` records half of its balance as the start of shard `i + c`, and whoever needs
that shard first creates it from the record.
"""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from . import codec, transitions, writes
from .effects import Flow, run_all
from .errors import ConfigurationError, DamagedShard, ShardgateError
from .keys import BucketKey
from .replies import Outcome
from .state import BUCKET_MISSING, MAX_SHARD_COUNT, NO_DELTA, Amounts, BucketState, Delta
from .table import Table

WCU_WINDOW_MS: Final = 1000
DOUBLING_INTERVAL_MS: Final = 3000
_REQUESTS_PER_SHARE: Final = 4

Images = dict[int, BucketState | None]
Family = dict[int, BucketState]


class HotKey(Exception):
    """DynamoDB throttled a write for its key range, and did not apply it."""


class Written(NamedTuple):
    applied: bool
    state: BucketState | None  # the item afterwards, applied or not
    in_doubt: bool = False  # not seen to be applied, but an earlier attempt may have been
    error: ShardgateError | None = None  # that ended the attempts


def new_write_id(table: Table) -> str:
    return table.env.writer + table.env.new_id()


def send(table: Table, write: writes.Write, *, raise_hot: bool = False) -> Flow[Written]:
    """Send a write until its outcome is known. A resend that finds its own id has succeeded."""
    written = yield from try_to_send(table, write, raise_hot=raise_hot)
    if written.error:
        raise written.error
    return written


def try_to_send(table: Table, write: writes.Write, *, raise_hot: bool = False) -> Flow[Written]:
    """As `send`, for those who must know whether a write that failed may have been applied."""
    in_doubt = False
    while True:
        request = {"TableName": table.env.table_name, **write.params}
        try:
            reply = yield from table.attempt(write.operation, request)
        except ShardgateError as error:
            return Written(False, None, in_doubt, (yield from _cause_of(table, write, error)))
        if reply.outcome is Outcome.OK:
            return Written(True, codec.decode(reply.body.get("Attributes") or write.params["Item"]))
        if reply.outcome is Outcome.CONDITION_FAILED:
            if not reply.body.get("Item"):
                return Written(False, BUCKET_MISSING, in_doubt)
            state = codec.decode(reply.body["Item"])
            applied = write.id in state.write_ids or state.incarnation.startswith(write.id)
            return Written(applied, state, in_doubt and not applied)
        if reply.outcome is Outcome.UNKNOWN:
            write, in_doubt = write.again() if write.again else write, True
        elif reply.outcome is Outcome.HOT_KEY and raise_hot and not in_doubt:
            raise HotKey
        yield from table.back_off()


def _cause_of(table: Table, write: writes.Write, error: ShardgateError) -> Flow[ShardgateError]:
    """DynamoDB calls an update invalid if the item lacks an operand, and does not name the item."""
    is_invalid = isinstance(error, ConfigurationError) and error._aws_code == "ValidationException"
    if is_invalid and "Key" in write.params:
        try:
            for item in (yield from table.get([write.params["Key"]])):
                codec.decode(item)
        except DamagedShard as damage:
            return damage
        except ShardgateError:
            return error
    return error


def read(table: Table, key: BucketKey, shards: Iterable[int]) -> Flow[Images]:
    images: Images = dict.fromkeys(shards)
    for item in (yield from table.get([key.item_key(shard) for shard in images])):
        state = codec.decode(item)
        images[state.shard] = state
    return images


def read_one(table: Table, key: BucketKey, shard: int) -> Flow[BucketState | None]:
    return (yield from read(table, key, [shard]))[shard]


def assemble(images: Mapping[int, BucketState | None]) -> tuple[Family, set[int]]:
    """The shards whose shares sum to the limit, and the ones that must be read to complete them.

    A child counts only if its donor's image shows the split, so that images taken at different
    moments never count a token twice. A child that is recorded but not stored counts too.
    """
    root = images.get(0)
    if root is None:
        return {}, set() if 0 in images else {0}
    family, unread, donors = {0: root}, set(), [root]
    while donors:
        donor = donors.pop()
        for bit in range(donor.shard.bit_length(), donor.shard_count.bit_length() - 1):
            shard = donor.shard + (1 << bit)
            child = images.get(shard)
            if child is not None and child.family == root.family:
                family[shard] = child
                donors.append(child)
            elif shard in images and donor.split_off is not None and shard == donor.newest_child:
                family[shard] = transitions.child_of(donor)
            else:
                unread.add(shard)
    return family, unread


def read_family(
    table: Table, key: BucketKey, count: int = 1, known: Mapping[int, BucketState] | None = None
) -> Flow[Family]:
    """Every shard of a bucket thought to have `count`, reading all but the `known` ones."""
    images: Images = dict(known or {})
    if unknown := set(range(count)) - images.keys():
        images |= yield from read(table, key, unknown)
    while True:
        family, wanted = assemble(images)
        if not wanted:
            return family
        if absent := wanted & images.keys():
            images |= yield from _read_required(table, family[0], absent)
        else:
            expected = range(family[0].shard_count) if family else ()
            images |= yield from read(table, key, {*wanted, *expected} - images.keys())


def _read_required(table: Table, member: BucketState, shards: set[int]) -> Flow[Images]:
    """Read shards that an earlier image shows to exist, and shard 0 too if any does not.

    A family loses no shard before it loses shard 0. So if that is still there, this is damage.
    """
    images = yield from read(table, member.key, shards)
    if lost := [shard for shard, s in images.items() if s is None or s.family != member.family]:
        root = images[0] = yield from read_one(table, member.key, 0)
        if root is not None and root.family == member.family:
            raise DamagedShard.at(member.key.item_key(min(lost))["PK"]["S"], "is missing")
    return images


def store(
    table: Table,
    before: BucketState,
    after: BucketState,
    delta: Delta = NO_DELTA,
    *,
    raise_hot: bool = False,
) -> Flow[Written]:
    """Write `after`, less `delta`, provided that the item is still of `before`'s generation."""
    write_id = new_write_id(table)
    if before.is_stored:
        yield from create_child(table, before)
        write = writes.rewrite(before, after, delta, write_id)
    else:
        write = writes.create(after, delta, write_id)
    written = yield from send(table, write, raise_hot=raise_hot)
    found = written.state
    if before.shard and found is not None and found.family != before.family:
        yield from _evict_if_orphaned(table, found)
        return Written(False, BUCKET_MISSING)
    return written


def create_child(table: Table, donor: BucketState) -> Flow[bool]:
    """See to it that the shard which `donor` split off exists. True if this call created it."""
    while donor.split_off is not None:
        images = yield from read(table, donor.key, {0, donor.newest_child})
        root, child = images[0], images[donor.newest_child]
        if root is None or root.family != donor.family:
            break  # the bucket was deleted, and its records with it
        if child is not None and child.family == donor.family:
            break
        child = transitions.child_of(donor)
        written = yield from store(table, child, child)
        if written.state is not None:
            return written.applied
    return False


def split(table: Table, donor: BucketState, *, raise_hot: bool = False) -> Flow[Written]:
    after = transitions.split(donor, table.env.now_ms())
    return store(table, donor, after, raise_hot=raise_hot)


def locate(table: Table, key: BucketKey, shard: int) -> Flow[BucketState | None]:
    """A shard that was found missing, from its donor, which is split first if nobody has.

    The result may be yet to be stored. If the bucket has no such shard, it is shard 0, if any.
    """
    donor_shard = shard - (1 << (shard.bit_length() - 1))
    while True:
        images = yield from read(table, key, {0, donor_shard})
        root, donor = images[0], images[donor_shard]
        if root is None or root.shard_count <= shard:
            return root
        if donor is None or donor.family != root.family:
            donor = yield from locate(table, key, donor_shard)
            if donor is not None and not donor.is_stored:
                donor = (yield from store(table, donor, donor)).state
        while donor is not None and donor.shard == donor_shard and donor.shard_count <= shard:
            donor = (yield from split(table, donor)).state
        if donor is None or (donor.shard, donor.family) != (donor_shard, root.family):
            continue
        if donor.split_off is not None and donor.newest_child == shard:
            return transitions.child_of(donor)
        found = (yield from _read_required(table, root, {shard}))[shard]
        if found is not None and found.family == root.family:
            return found


def create_missing(table: Table, key: BucketKey) -> Flow[int]:
    """Split and create shards up to shard 0's count. Returns how many this call created."""

    def step(state: BucketState) -> Flow[int]:
        if state.is_stored:
            yield from split(table, state)
            return 0
        return int((yield from store(table, state, state)).applied)

    created, count = 0, 1
    while family := (yield from read_family(table, key, count)):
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
        yield from store(table, donor, transitions.refill(donor, table.env.now_ms()))


def wcu_is_exhausted(state: BucketState, now_ms: int) -> bool:
    """Whether the shard spent a second's writes in less than a second."""
    return state.is_stored and state.wcu < 1 and now_ms - state.wcu_since_ms < WCU_WINDOW_MS


def double(
    table: Table,
    root: BucketState,
    observed_count: int,
    typical: Amounts,
    *,
    raise_hot: bool = False,
) -> Flow[Written]:
    """Double the shard count, on shard 0, because a shard was hot at `observed_count`."""
    written = Written(False, root)
    while written.state is not None and not written.applied:
        if not may_double(written.state, observed_count, typical, table.env.now_ms()):
            break
        written = yield from split(table, written.state, raise_hot=raise_hot)
    return written


def may_double(state: BucketState, observed_count: int, typical: Amounts, now_ms: int) -> bool:
    """The count never comes down, so one spike must not take it all the way up."""
    count = state.shard_count
    return (
        count == observed_count < MAX_SHARD_COUNT
        and (count == 1 or now_ms - state.split_ms >= DOUBLING_INTERVAL_MS)
        and all(
            rule.soft or rule.capacity // (2 * count) >= _REQUESTS_PER_SHARE * typical[rule.name]
            for rule in state.rules
            if rule.name in typical
        )
    )


def _evict_if_orphaned(table: Table, state: BucketState) -> Flow[None]:
    """Delete a shard that outlived its bucket. A family that has lost shard 0 never returns."""
    root = yield from read_one(table, state.key, 0)
    if root is None or root.family != state.family:
        yield from table.request("DeleteItem", writes.delete(codec.encode(state)))
