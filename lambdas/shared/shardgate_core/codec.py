"""A shard as a DynamoDB item, and back. `docs/format.md` describes the attributes.

What debits and refunds change are top-level numbers. What only a new generation changes is packed
into the one string `st`, which is smaller and is parsed once rather than on every reply.
Whatever a later release added to either rides on the state, and is written back.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from . import families
from .arithmetic import accrual_ms
from .errors import DamagedShard
from .keys import Item, parse_bucket_key
from .schema import FORMAT_VERSION
from .state import (
    DESCENDANTS_USE,
    HOUR_MS,
    NEVER_MS,
    NO_HOLD,
    OWN_USE,
    SHARD_COUNTS,
    BucketState,
    Hold,
    LimitState,
    Rule,
    Writer,
)
from .table import check_format

TOKENS: Final = "tk:"
REFUNDED: Final = "rt:"
WRITE_ID_ATTRIBUTES: Final = ("w0", "w1", "w2", "w3")

_COUNTER_PREFIXES: Final = (OWN_USE, DESCENDANTS_USE)
_LIMIT_PREFIXES: Final = (TOKENS, REFUNDED, *_COUNTER_PREFIXES)
_REQUIRED_ATTRIBUTES: Final = frozenset(
    {"PK", "SK", "GSI2PK", "GSI3PK", "v", "fam", "inc", "gen", "bs", "lu", "hr", "wcu"}
    | {"shard_count", "ps", "st", "rf", "vu", "wt", "ru", "rm", *WRITE_ID_ATTRIBUTES}
)
_STAMP: Final = re.compile(r"\d+\.\d+\.\d+\.\d+:")
_WRITERS: Final = frozenset(Writer)
_FIXED_ATTRIBUTES: Final = _REQUIRED_ATTRIBUTES | {"ttl", "bz", "hc", "hu"}
_HEADER_CELLS: Final = 7
_LIMIT_CELLS: Final = 9
_DIGITS: Final = "0123456789abcdefghijklmnopqrstuvwxyz"
_SOFT, _INLINE, _DORMANT = 1, 2, 4
_KNOWN_FLAGS: Final = _SOFT | _INLINE | _DORMANT

_ITEM_BYTES: Final = 1000  # one write unit, with a margin
_FIXED_BYTES: Final = 200  # names and values of the attributes that every shard has
_LIMIT_BYTES: Final = 46  # its four numbers and their prefixes; each also repeats the name
_SLOT_BYTES: Final = 15
_NUMBER_BYTES: Final = 8
_WRITE_UNIT_BYTES: Final = 1024
_SIZED_STRINGS: Final = ("PK", "GSI2PK", "GSI3PK", "ps", "st")
# Far longer than a signed request stays valid.
_TOMBSTONE_LIFE_MS: Final = 24 * HOUR_MS


class _Unknown(NamedTuple):
    """What a later release added to a shard."""

    header_cells: Sequence[Any] = ()
    limit_cells: Mapping[str, Sequence[Any]] = {}
    limit_flags: Mapping[str, int] = {}
    attributes: Mapping[str, Item] = {}


_ALL_KNOWN: Final = _Unknown()


def number(value: int) -> Item:
    return {"N": str(value)}


def string(value: str) -> Item:
    return {"S": value}


@lru_cache(maxsize=1024)
def slot_key(position: int, end_ms: int) -> str:
    """The key in `ru` of one limit's slot: its position, then the slot's end in base 36."""
    digits = ""
    while end_ms:
        end_ms, digit = divmod(end_ms, 36)
        digits = _DIGITS[digit] + digits
    return _DIGITS[position] + digits


def encode(state: BucketState) -> Item:
    """The whole of a new item, which has no recent use."""
    # A child takes only its donor's strings. Anything else may be an amount, and count twice.
    inherited = {name: value for name, value in _unknown(state).attributes.items() if "S" in value}
    item = {
        **inherited,
        **state.key.item_key(state.shard),
        "GSI2PK": string(state.key.resource_index_key()),
        "GSI3PK": string(state.key.entity_index_key()),
        "v": number(FORMAT_VERSION),
        "fam": string(state.family),
        "inc": string(state.incarnation),
        "gen": number(state.generation),
        "bs": number(state.basis),
        "lu": number(state.used_ms),
        "hr": number(state.usage_hour),
        "wcu": number(state.wcu),
        **encode_generation(state),
    }
    for attribute, write_id in zip(WRITE_ID_ATTRIBUTES, state.write_ids, strict=True):
        item[attribute] = string(write_id)
    for name, limit in state.limits.items():
        item[TOKENS + name] = number(limit.tokens)
    for counter, total in state.counters.items():
        item[counter] = number(total)
    return item


def encode_generation(state: BucketState) -> Item:
    """The attributes that each new generation sets outright."""
    packed = _pack(state)
    attributes = {
        "shard_count": number(state.shard_count),
        "ps": string(state.stamp),
        "st": string(packed),
        "rf": number(state.refilled_ms),
        "vu": number(state.valid_until_ms),
        "wt": number(state.wcu_since_ms),
        "ru": {"M": {}},
        "rm": number(_slot_room(state, packed)),
        **encode_restraints(state),
    }
    expires_ms = _expiry_ms(state)
    if expires_ms < NEVER_MS:
        attributes["ttl"] = number(-(-expires_ms // 1000))
    return attributes


def encode_restraints(state: BucketState) -> Item:
    """What keeps a bucket from merging. Most shards have none of it."""
    numbers = {"bz": state.busy_ms}
    if state.hold.until_ms:
        numbers |= {"hc": state.hold.shard_count, "hu": state.hold.until_ms}
    return {attribute: number(value) for attribute, value in numbers.items() if value}


def decode(item: Item) -> BucketState:
    check_format(item)
    try:
        return _checked(_decode(item), item)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        lacking = sorted(_REQUIRED_ATTRIBUTES - item.keys())
        fault = f"lacks {', '.join(lacking)}" if lacking else f"cannot be read ({error!r})"
        raise DamagedShard.at(item.get("PK", {}).get("S", ""), fault) from error


def _decode(item: Item) -> BucketState:
    bucket_key, shard = parse_bucket_key(item["PK"]["S"])
    header, packed_limits, unknown = _unpack(item["st"]["S"])
    epoch, wcu_per_second, created_by, created_hour, split_ms, held, split_off = header
    limits, recent = {}, []
    for rule, carry, bonus, dormant in packed_limits:
        tokens, refunded = int(item[TOKENS + rule.name]["N"]), item.get(REFUNDED + rule.name)
        refunded = int(refunded["N"]) if refunded else 0
        slots: dict[int, int] = {}
        recent.append(slots)
        limits[rule.name] = LimitState(rule, tokens, carry, bonus, refunded, slots, dormant)
    for key, used in item["ru"]["M"].items():
        recent[int(key[0], 36)][int(key[1:], 36)] = int(used["N"])
    others = [name for name in item if name not in _FIXED_ATTRIBUTES]
    if added := {name: item[name] for name in others if not name.startswith(_LIMIT_PREFIXES)}:
        unknown = (unknown or _ALL_KNOWN)._replace(attributes=added)
    return BucketState(
        key=bucket_key,
        shard=shard,
        shard_count=int(item["shard_count"]["N"]),
        family=item["fam"]["S"],
        incarnation=item["inc"]["S"],
        stamp=item["ps"]["S"],
        epoch=epoch,
        limits=limits,
        refilled_ms=int(item["rf"]["N"]),
        used_ms=int(item["lu"]["N"]),
        wcu_per_second=wcu_per_second,
        wcu=int(item["wcu"]["N"]),
        wcu_since_ms=int(item["wt"]["N"]),
        generation=int(item["gen"]["N"]),
        basis=int(item["bs"]["N"]),
        counters=_counters(item, others),
        usage_hour=int(item["hr"]["N"]),
        write_ids=(item["w0"]["S"], item["w1"]["S"], item["w2"]["S"], item["w3"]["S"]),
        slot_room=int(item["rm"]["N"]),
        expires_ms=int(item["ttl"]["N"]) * 1000 if "ttl" in item else NEVER_MS,
        created_by=created_by,
        created_hour=created_hour,
        split_ms=split_ms,
        split_off=None if split_off is None else dict(zip(limits, split_off, strict=True)),
        held=bool(held),
        busy_ms=int(item["bz"]["N"]) if "bz" in item else 0,
        hold=Hold(int(item["hc"]["N"]), int(item["hu"]["N"])) if "hu" in item else NO_HOLD,
        write_units=_write_units(item, others),
        unknown=unknown,
    )


def _checked(state: BucketState, item: Item) -> BucketState:
    """A wrong value would otherwise show later: as a bare error, or as writes that never pass."""
    is_sound = {
        "v": int(item["v"]["N"]) == FORMAT_VERSION,
        "vu": int(item["vu"]["N"]) == state.valid_until_ms,
        "shard_count": state.shard_count in SHARD_COUNTS and state.shard < state.shard_count,
        "ps": _STAMP.match(state.stamp),
        "fam": families.is_well_formed(state.family),
        "inc": state.incarnation,
        "w0": state.write_ids[0][:1] in _WRITERS,
        "GSI2PK": item["GSI2PK"]["S"],
        "GSI3PK": item["GSI3PK"]["S"],
    }
    if not all(is_sound.values()):
        raise ValueError(", ".join(name for name in is_sound if not is_sound[name]) + " is wrong")
    return state


def _write_units(item: Item, numbers: Sequence[str]) -> int:
    """Near enough, and quickly: `numbers` are the attributes that each limit adds."""
    size = _FIXED_BYTES + len("".join([item[name]["S"] for name in _SIZED_STRINGS]).encode())
    size += len("".join(numbers)) + _NUMBER_BYTES * len(numbers)
    return 1 + (size + _SLOT_BYTES * len(item["ru"]["M"])) // _WRITE_UNIT_BYTES


def decode_counters(item: Item) -> dict[str, int]:
    return _counters(item, item)


def _counters(item: Item, names: Iterable[str]) -> dict[str, int]:
    return {name: int(item[name]["N"]) for name in names if name.startswith(_COUNTER_PREFIXES)}


def _unknown(state: BucketState) -> _Unknown:
    return state.unknown if isinstance(state.unknown, _Unknown) else _ALL_KNOWN


def _pack(state: BucketState) -> str:
    unknown = _unknown(state)
    split_off = None if state.split_off is None else [state.split_off[n] for n in state.limits]
    rows: list[Any] = [
        [
            *(state.epoch, state.wcu_per_second, state.created_by, state.created_hour),
            *(state.split_ms, int(state.held), split_off),
            *unknown.header_cells,
        ]
    ]
    for limit in state.limits.values():
        rule = limit.rule
        flags = _SOFT * rule.soft + _INLINE * rule.inline + _DORMANT * limit.dormant
        flags |= unknown.limit_flags.get(rule.name, 0)
        row = [rule.name, rule.capacity, rule.refill, rule.period_ms, limit.carry, flags]
        row += [rule.until_ms, rule.slowest_refill, limit.bonus]
        added = unknown.limit_cells.get(rule.name, ())
        while not (added or row[-1]):
            row.pop()
        rows.append([*row, *added])
    return json.dumps(rows, separators=(",", ":"))


@lru_cache(maxsize=1024)
def _unpack(packed: str) -> tuple[list[Any], list[tuple[Rule, int, int, bool]], _Unknown | None]:
    header, *rows = json.loads(packed)
    header[2] = Writer(header[2])
    _check_whole([*header[:2], *header[3:6], *(header[6] or ())])
    limits, added_cells, added_flags = [], {}, {}
    for row in rows:
        cells = (row + [0] * _LIMIT_CELLS)[:_LIMIT_CELLS]
        name, capacity, refill, period_ms, carry, flags, until_ms, slowest, bonus = cells
        _check_whole(cells[1:])
        if refill < 0 or (refill and period_ms <= 0):
            raise ValueError(f"the rate of {name!r} is wrong")
        soft, inline = bool(flags & _SOFT), bool(flags & _INLINE)
        rule = Rule(name, capacity, refill, period_ms, soft, inline, until_ms, slowest)
        limits.append((rule, carry, bonus, bool(flags & _DORMANT)))
        if len(row) > _LIMIT_CELLS:
            added_cells[name] = row[_LIMIT_CELLS:]
        if flags & ~_KNOWN_FLAGS:
            added_flags[name] = flags & ~_KNOWN_FLAGS
    added = header[_HEADER_CELLS:], added_cells, added_flags
    return header[:_HEADER_CELLS], limits, _Unknown(*added) if any(added) else None


def _check_whole(cells: Iterable[object]) -> None:
    for cell in cells:
        if not isinstance(cell, int):
            raise TypeError(f"st has {cell!r} for a whole number")


def _slot_room(state: BucketState, packed: str) -> int:
    """How many entries `ru` may hold such that one more debit leaves the item under 1 KB."""
    key = state.key
    texts = [key.item_key(state.shard)["PK"]["S"], key.resource_index_key(), key.entity_index_key()]
    names = {*state.limits, *(counter[len(OWN_USE) :] for counter in state.counters)}
    taken = _FIXED_BYTES + sum(len(text.encode()) for text in [*texts, state.stamp, packed])
    taken += sum(_LIMIT_BYTES + 4 * len(name) for name in names)
    taken += (2 + _NUMBER_BYTES) * len(encode_restraints(state))
    taken += len(state.family) - len(state.lineage)
    # Written out, an attribute is no smaller than DynamoDB counts it.
    taken += sum(len(repr(pair).encode()) for pair in _unknown(state).attributes.items())
    rates = sum(not rule.is_quota for rule in state.rules)
    # An item that is over 1 KB anyway gets the room that is left in its last kilobyte.
    free = _ITEM_BYTES - taken % _ITEM_BYTES
    return max(rates, free // _SLOT_BYTES - rates)


def _expiry_ms(state: BucketState) -> int:
    """A time by which a deleted item and a surviving one would behave the same, if there is one."""
    if state.is_tombstone:
        return state.refilled_ms + _TOMBSTONE_LIFE_MS
    if state.shard_count > 1:
        return NEVER_MS
    last_debit_ms = max(state.valid_until_ms, state.refilled_ms)
    expires_ms = last_debit_ms
    for limit in state.limits.values():
        rule = limit.rule
        if limit.bonus or (rule.is_quota and not rule.until_ms and limit.tokens != rule.capacity):
            return NEVER_MS
        if rule.is_quota:
            expires_ms = max(expires_ms, rule.until_ms)
        else:
            missing = rule.capacity - min(0, limit.tokens)
            fill_ms = accrual_ms(rule._replace(refill=rule.slowest_refill or rule.refill), missing)
            expires_ms = max(expires_ms, last_debit_ms + fill_ms)
    return expires_ms + HOUR_MS
