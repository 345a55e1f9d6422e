"""Refilling a shard before its clients have to."""

from shardgate_core import shards, transitions
from shardgate_core.effects import Flow
from shardgate_core.state import Amounts, BucketState
from shardgate_core.table import Table


def try_refill_bucket(table: Table, image: BucketState, used: Amounts) -> Flow[bool]:
    """Top up a shard whose stored balance would not last another batch that `used` as much.

    The stream's image only prompts this. The refill comes from a fresh read, since one from an old
    image would date every debit since to the present, and so forfeit their accrual.
    """
    if not _is_worth_refilling(image, used, table.env.now_ms()):
        return False
    state = yield from shards.read_one(table, image.key, image.shard)
    now_ms = table.env.now_ms()
    if state is None or not _is_worth_refilling(state, used, now_ms):
        return False
    return (yield from shards.store(table, state, transitions.refill(state, now_ms))).applied


def _is_worth_refilling(state: BucketState, used: Amounts, now_ms: int) -> bool:
    if now_ms >= state.valid_until_ms:
        return False  # only a client knows the policy that comes next
    in_use = [rule for rule in state.rules if not rule.soft and used.get(rule.name, 0) > 0]
    low = [rule for rule in in_use if state.limits[rule.name].tokens < 2 * used[rule.name]]
    refilled = transitions.refill(state, now_ms) if low else state
    # A bucket that spends all it accrues gains too little to spare any client the slow path.
    return any(
        refilled.limits[rule.name].tokens - state.limits[rule.name].tokens
        >= max(1, min(used[rule.name], state.share(rule) // 4))
        for rule in low
    )
