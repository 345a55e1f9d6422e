"""Adding one limiter's header fields to a response that may have another's already."""

import re
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from .._model.headers import LEGACY_FIELDS, LIMIT_FIELD, POLICY_FIELD

Headers = Iterable[tuple[str, str]]

_POLICY: Final = re.compile(r'("[^"]+");q=(\d{1,15})(?:;[^;]+)*')
_LIMIT: Final = re.compile(r'("[^"]+");a=(\d{1,15})(?:;w=(\d{1,15}))?')


class _Described(NamedTuple):
    """One limit, as the two fields have it."""

    policy: re.Match[str]
    limit: re.Match[str] | None

    @property
    def slack(self) -> tuple[float, int]:
        """Least for the limit with the fewest tokens, and then for the slowest to come back."""
        return (int(self.limit[2]), -int(self.limit[3] or 0)) if self.limit else (float("inf"), 0)


def combine(present: Headers, ours: Mapping[str, str]) -> dict[str, str]:
    """The fields to set. Each limit's name appears once, and the legacy fields show the tightest.

    A limiter that refused has the last word, and fields in a form other than ours are left alone.
    """
    theirs: dict[str, str] = {}
    for name, value in present:
        name = name.lower()
        theirs[name] = f"{theirs[name]}, {value}" if name in theirs else value
    new = {name: value for name, value in ours.items() if name.lower() not in theirs}
    inner = _parse(theirs.get(POLICY_FIELD.lower(), ""), theirs.get(LIMIT_FIELD.lower(), ""))
    outer = _parse(ours.get(POLICY_FIELD, ""), ours.get(LIMIT_FIELD, ""))
    if inner is None:
        return {name: new[name] for name in new.keys() & {"Retry-After"}}
    if not (inner and outer):
        return new

    has_refused = "retry-after" in theirs and "Retry-After" not in ours
    limits = dict(inner)
    for name, described in outer.items():
        if name not in inner or (not has_refused and described.slack < inner[name].slack):
            limits[name] = described
    new[POLICY_FIELD] = ", ".join(each.policy[0] for each in limits.values())
    if counted := [each.limit[0] for each in limits.values() if each.limit]:
        new[LIMIT_FIELD] = ", ".join(counted)

    has_legacy = LEGACY_FIELDS[0].lower() in theirs
    if (has_legacy and not has_refused) or LEGACY_FIELDS[0] in new:
        first = min((inner if has_refused else limits).values(), key=lambda each: each.slack)
        if first.limit:
            values = first.policy[2], first.limit[2], first.limit[3] or "0"
            new.update(zip(LEGACY_FIELDS, values, strict=True))
    return new


def combined(present: Headers, ours: Mapping[str, str]) -> list[tuple[str, str]]:
    """All of the response's headers."""
    present = list(present)
    fields = combine(present, ours)
    replaced = {name.lower() for name in fields}
    return [*(pair for pair in present if pair[0].lower() not in replaced), *fields.items()]


def _parse(policy_field: str, limit_field: str) -> dict[str, _Described] | None:
    policies, limits = _items(_POLICY, policy_field), _items(_LIMIT, limit_field)
    if policies is None or limits is None or not limits.keys() <= policies.keys():
        return None
    return {name: _Described(policy, limits.get(name)) for name, policy in policies.items()}


def _items(pattern: re.Pattern[str], field: str) -> dict[str, re.Match[str]] | None:
    matches = [pattern.fullmatch(item.strip()) for item in field.split(",")] if field else []
    return {match[1]: match for match in matches if match} if all(matches) else None
