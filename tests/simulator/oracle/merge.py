"""A merge makes and loses nothing: what its shards hold afterwards is what they held before."""

from collections import Counter

from tests.simulator.oracle.balance import part_of
from tests.simulator.oracle.violation import Violation
from tests.simulator.units import GRAIN


def check_merge(writes, specs, skew_ms):
    """`specs` are the limits in force. Returns how many of their balances could be judged."""
    bucket = writes[0].bucket
    before, after = Counter(), Counter()
    for write in writes:
        before.update(write.old.counters)
        after.update({} if write.new.is_tombstone else write.new.counters)
    if before != after:
        raise Violation("usage", f"a merge of {bucket} turned {before} into {after}")
    heirs = [write.new for write in writes if not write.new.is_tombstone]
    in_force = [rule.name for rule in heirs[0].rules]  # none of them, under a bypass
    names = [name for name in in_force if name in specs and _stands_throughout(name, writes)]
    for name in names:
        held = sum(heir.limits[name].tokens for heir in heirs)
        least, most = (
            sum(_held_at(write, name, specs[name], at_ms, pick) for write in writes)
            for at_ms, pick in [(heirs[0].refilled_ms - skew_ms, min), (heirs[0].refilled_ms, max)]
        )
        rounding = 0 if specs[name].quota_ms else 2 * GRAIN * len(writes)
        if not least - rounding <= held <= most + rounding:
            raise Violation(
                "over-admission" if held > most else "lost tokens",
                f"a merge left {held} of {name!r} in {bucket}, from {least:.0f} to {most:.0f}",
            )
    return len(names)


def _stands_throughout(name, writes):
    """Else the merge also resized, reset or rolled over a shard, which other checks judge."""
    heir = writes[0].new
    return all(
        (write.old.stamp, write.old.epoch) == (heir.stamp, heir.epoch)
        and not write.old.is_restamped
        and write.old.limits[name].rule.until_ms in (0, heir.limits[name].rule.until_ms)
        for write in writes
    )


def _held_at(write, name, spec, at_ms, pick):
    """`pick` takes the least or the most of a schedule. A closed shard has no recent use."""
    old = write.old
    tokens = old.limits[name].tokens
    if spec.quota_ms:
        return tokens
    part = part_of(spec, old.shard_count)
    share = pick(part.least_share, part.most_share)
    gain = pick(part.least_per_ms, part.most_per_ms) * max(0, at_ms - old.refilled_ms)
    tokens = max(tokens, -share) if spec.soft else tokens
    return max(tokens, min(share, tokens + gain))
