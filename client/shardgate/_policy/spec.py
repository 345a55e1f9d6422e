"""Merging levels into what one bucket must be."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shardgate_core.errors import ConfigurationError
from shardgate_core.keys import ALL_RESOURCES, BucketKey
from shardgate_core.state import (
    NEVER_MS,
    BucketState,
    Rule,
    Sizing,
    has_newer_level,
    make_stamp,
    stamp_versions,
)

from .._model.limit import MAX_LIMITS_PER_BUCKET, Limit, largest_capacity, limit_to_json, rule_at
from .documents import EVERY_RESOURCE, SYSTEM, Documents, Level, Scope, Subject, scopes_of


class Policy:
    """Four levels and `limits=`, merged. Entities with no limits of their own share one."""

    def __init__(self, levels: Sequence[Level], inline: tuple[Limit, ...], spans: bool) -> None:
        self.inline = inline
        self.limits: dict[str, Limit] = {}
        self.ranks: dict[str, int] = {}  # of the level that each stored limit comes from
        for rank, level in enumerate(levels):
            # The spanning bucket takes flags from every level, but limits only from its own two.
            for limit in () if spans and rank % 2 == 0 else level.limits:
                self.limits[limit.name], self.ranks[limit.name] = limit, rank
        self.limits.update((limit.name, limit) for limit in inline)
        if len(self.limits) > MAX_LIMITS_PER_BUCKET:
            raise ConfigurationError(
                f"at most {MAX_LIMITS_PER_BUCKET} limits apply to one bucket, but the levels "
                f"come to these: {', '.join(sorted(self.limits))}"
            )
        self.disabled = any(level.disabled for level in levels)
        self.bypass = any(level.bypass for level in levels)
        self.has_entity_levels = any(level.version for level in levels[2:])
        self.topped_up = levels[-1].topped_up
        self._enforced = [] if self.bypass else [self.limits[n] for n in sorted(self.limits)]
        self.largest = {lim.name: largest_capacity(lim) for lim in self._enforced if not lim.soft}
        self._changed_ms = max(level.changed_ms for level in levels)
        self._rules: tuple[int, int, tuple[Rule, ...]] = (0, 0, ())
        text = json.dumps([limit_to_json(limit) for limit in self._enforced], sort_keys=True)
        digest = hashlib.blake2s(text.encode(), digest_size=6).hexdigest()
        stamp = make_stamp((level.version for level in levels), digest)
        self.sizing = Sizing(stamp, levels[-1].resets, self._rules_at)

    def _rules_at(self, now_ms: int) -> tuple[Rule, ...]:
        from_ms, until_ms, rules = self._rules
        if not from_ms <= now_ms < until_ms:
            rules = tuple(self._rule_at(limit, now_ms) for limit in self._enforced)
            until_ms = min((rule.until_ms for rule in rules if rule.until_ms), default=NEVER_MS)
            self._rules = (now_ms, until_ms, rules)
        return rules

    def _rule_at(self, limit: Limit, now_ms: int) -> Rule:
        rule = rule_at(limit, now_ms)
        if limit in self.inline:
            return rule._replace(inline=True, since_ms=NEVER_MS)  # nothing says since when
        return rule._replace(since_ms=max(rule.since_ms, self._changed_ms))


_shared_policy = lru_cache(maxsize=1024)(Policy)


class BucketSpec(NamedTuple):
    key: BucketKey
    policy: Policy
    deletions: int  # of the entity: what is known of a bucket from before one is void

    def is_older_than(self, state: BucketState) -> bool:
        stamp = self.policy.sizing.stamp
        return state.stamp != stamp and has_newer_level(state.stamp, than=stamp)

    def sizing_as_stored(self, root: BucketState | None) -> Sizing:
        """For those who have no `limits=` to pass: the policy, under the ones last passed."""
        sizing = self.policy.sizing
        inline = [rule for rule in root.rules if rule.inline] if root else []
        if root is None or not inline or self.policy.inline:
            return sizing

        def rules_at(now_ms: int) -> tuple[Rule, ...]:
            rules = {rule.name: rule for rule in sizing.rules_at(now_ms)}
            for rule in inline:
                ended = rule.until_ms <= now_ms
                rules[rule.name] = rule._replace(until_ms=0) if ended else rule
            return tuple(rules[name] for name in sorted(rules))

        # No caller's digest matches, so the next one sizes the bucket for itself.
        return Sizing(make_stamp(stamp_versions(sizing.stamp)), sizing.epoch, rules_at)


def subjects_of(key: BucketKey) -> list[Subject]:
    return list(dict.fromkeys(scope.subject for scope in scopes_of(key.entity_id, key.resource)))


def spec_for(key: BucketKey, documents: Documents, inline: tuple[Limit, ...] = ()) -> BucketSpec:
    entity = documents[Subject("entity", key.entity_id)]
    levels = (  # as in `scopes_of`
        documents[SYSTEM].level(EVERY_RESOURCE),
        documents[Scope(None, key.resource).subject].level(key.resource),
        entity.level(EVERY_RESOURCE),
        entity.level(key.resource),
    )
    return BucketSpec(
        key, _shared_policy(levels, inline, key.resource == ALL_RESOURCES), entity.deletions
    )
