"""Adding one limiter's header fields to a response that may have another's already."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final, NamedTuple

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
        return (int(self.limit[2]), -int(self.limit[3] or 0)) if self.limit else (math.inf, 0)

    @property
    def part_left(self) -> float:
        return self.slack[0] / max(1, int(self.policy[2]))


def add_to(response: Any, ours: Mapping[str, str]) -> None:
    """For a response of Django's, Flask's or Starlette's."""
    status = response.status_code or 200  # FastAPI gives dependencies a draft, which has none
    for name, value in _to_set(status, response.headers.items(), ours).items():
        response.headers[name] = value


def merged(status: int, present: Headers, ours: Mapping[str, str]) -> list[tuple[str, str]]:
    """All of the response's headers."""
    present = list(present)
    fields = _to_set(status, present, ours)
    replaced = {name.lower() for name in fields}
    return [*(pair for pair in present if pair[0].lower() not in replaced), *fields.items()]


def _to_set(status: int, present: Headers, ours: Mapping[str, str]) -> dict[str, str]:
    """Each limit's name appears once, and the legacy fields show the tightest.

    A limiter that refused has the last word, and fields in a form other than ours are left alone.
    """
    theirs = _by_name(present)
    missing = {name: value for name, value in ours.items() if name.lower() not in theirs}
    their_limits, our_limits = _parse(theirs), _parse(_by_name(ours.items()))
    if their_limits is None:
        return {name: missing[name] for name in missing.keys() & {"Retry-After"}}
    if not (their_limits and our_limits):
        return missing

    they_refused = status >= 400 and "retry-after" in theirs and "Retry-After" not in ours
    limits = dict(their_limits)
    for name, described in our_limits.items():
        if name not in limits or (not they_refused and described.slack < limits[name].slack):
            limits[name] = described
    fields = missing | _fields_of(limits.values())

    they_have_legacy = LEGACY_FIELDS[0].lower() in theirs
    if (they_have_legacy and not they_refused) or LEGACY_FIELDS[0] in missing:
        among = _refusing(their_limits, theirs["retry-after"]) if they_refused else limits.values()
        fields |= _legacy_fields_of(among)
    return fields


def _fields_of(limits: Collection[_Described]) -> dict[str, str]:
    fields = {POLICY_FIELD: ", ".join(each.policy[0] for each in limits)}
    counted = ", ".join(each.limit[0] for each in limits if each.limit)
    return fields | ({LIMIT_FIELD: counted} if counted else {})


def _refusing(limits: dict[str, _Described], retry_after: str) -> Iterable[_Described]:
    """Those whose window is the retry time. A cap has none, so failing that, all."""
    found = [each for each in limits.values() if each.limit and each.limit[3] == retry_after]
    return found or limits.values()


def _legacy_fields_of(limits: Iterable[_Described]) -> dict[str, str]:
    policy, limit = min(limits, key=lambda each: (each.part_left, each.slack))
    if limit is None:
        return {}
    return dict(zip(LEGACY_FIELDS, (policy[2], limit[2], limit[3] or "0"), strict=True))


def _by_name(headers: Headers) -> dict[str, str]:
    """In lower case, with repeated lines joined."""
    joined: dict[str, str] = {}
    for name, value in headers:
        name = name.lower()
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


def _parse(headers: dict[str, str]) -> dict[str, _Described] | None:
    """None if the fields are in some other form."""
    policies = _items(_POLICY, headers.get(POLICY_FIELD.lower(), ""))
    limits = _items(_LIMIT, headers.get(LIMIT_FIELD.lower(), ""))
    if policies is None or limits is None or not limits.keys() <= policies.keys():
        return None
    return {name: _Described(policy, limits.get(name)) for name, policy in policies.items()}


def _items(pattern: re.Pattern[str], field: str) -> dict[str, re.Match[str]] | None:
    matches = [pattern.fullmatch(item.strip()) for item in field.split(",")] if field else []
    return {match[1]: match for match in matches if match} if all(matches) else None
