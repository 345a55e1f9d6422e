"""Ways to break the product, one safeguard at a time."""

from unittest.mock import patch

from shardgate._admission.outage.local import LocalBuckets
from shardgate._admission.outage.unmetered import UnmeteredUse
from shardgate_core import transitions, writes


def _without(name):
    return lambda: patch.object(writes, name, lambda *arguments: None)


def _never_refusing(kind, name):
    return lambda: patch.object(kind, name, return_value=None)


def _without_generation_pin():
    return patch.object(writes, "_pin_generation", lambda update, state: update.add("gen", 1))


def _with_fresh_shares():
    """A new shard starts full, rather than with the tokens that its donor gave up."""
    child_of = transitions.child_of

    def full_child_of(donor):
        child = child_of(donor)
        full = {
            n: limit._replace(tokens=child.share(limit.rule)) for n, limit in child.limits.items()
        }
        return child._replace(limits=full)

    return patch.object(transitions, "child_of", full_child_of)


REMOVALS = {
    "generation": _without_generation_pin,
    "incarnation": _without("_pin_incarnation"),
    "recent-use": _without("_record_use"),
    "moved-tokens": _with_fresh_shares,
    "refund-guard": _without("_guard_refunds"),
    "valid-until": _without("_require_valid"),
    "unmetered-count": _never_refusing(UnmeteredUse, "take"),
    "metered-held-to-unmetered": _never_refusing(UnmeteredUse, "refusal"),
    "local-fraction": _never_refusing(LocalBuckets, "take"),
}
