"""One change to one shard, as the table saw it."""

from shardgate_core import codec
from shardgate_core.state import OWN_USE
from tests.simulator.oracle.policy import versions_of


class Write:
    """The codec only reads the images. No balance that the product computed is trusted."""

    def __init__(self, old, new_item, sent, now_ms, top_up, spared):
        self.old = old
        self.new = new = codec.decode(new_item)
        self.sent = sent
        self.now_ms = now_ms
        self.top_up = top_up
        self.bucket = new.key[1:]
        self.is_rewrite = old is None or new.generation != old.generation
        self.was_split = old is not None and new.shard_count > old.shard_count
        self.is_merge = old is not None and new.family != old.family

        # A stamp without a digest only closes the fast path: the shard is sized as before.
        self.versions = None if new.is_restamped else versions_of(new.stamp)
        self.used = {}  # by limit name; negative for a refund
        for counter, total in () if self.is_merge else new.counters.items():
            if moved := total - (old.counters.get(counter, 0) if old else 0):
                name = counter[len(OWN_USE) :]
                self.used[name] = self.used.get(name, 0) + moved
        self.charged = dict(self.used)  # less what a shadow limit was spared
        for name, used in self.used.items():
            amount = spared.get(new.write_ids[0], {}).get(name, 0)
            self.charged[name] -= amount if used > 0 else -amount
        # A flow sends nothing after its deadline, so it read its clock no earlier than this.
        self.earliest_ms = sent.at_ms - sent.process.timeout_ms
        self.in_flight_ms = max(0, now_ms - max(self.earliest_ms, new.refilled_ms, new.used_ms))

    def returned(self, name):
        """The tokens that a refund put back."""
        if self.is_rewrite or name not in self.new.limits:
            return 0
        return max(0, self.new.limits[name].tokens - self.old.limits[name].tokens)

    def unforced(self, name):
        """The part of a debit that cannot have been an adjustment, which may leave debt."""
        forced = sum(claim.forced.get((self.bucket, name), 0) for claim in self.sent.claims)
        return max(0, self.charged.get(name, 0) - forced)

    def refunds_since_ms(self):
        """No debit that this write refunds is older."""
        return min((claim.debits_since_ms for claim in self.sent.claims), default=self.now_ms)
