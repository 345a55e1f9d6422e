"""The oracle's ledger is in whole nanotokens, and the reports that it judges are floats."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from shardgate import UsageRow
from tests.simulator.oracle.usage import UsageLedger
from tests.simulator.oracle.violation import Violation


def judge(charged_nanotokens, reported_tokens):
    ledger = UsageLedger(skew_ms=0)
    ledger.on_write(
        SimpleNamespace(
            bucket=("e", "r"),
            new=SimpleNamespace(usage_hour=0),
            earliest_ms=0,
            now_ms=0,
            used={"n": charged_nanotokens},
        )
    )
    row = UsageRow(datetime.fromtimestamp(0, UTC), {"n": reported_tokens}, "e", "r")
    ledger.check_report("e", "r", [row])


@pytest.mark.parametrize(
    ("charged_nanotokens", "nearest", "wrong"),
    [
        (1, 0.000000001, 0.000000002),
        (999_999_999_999_999, 999_999.999999999, 1_000_000),
        (11_964_786_367_607_769, 11_964_786.367607769, 11_964_786.367607767),
    ],
)
def test_only_the_float_nearest_to_the_charge_passes(charged_nanotokens, nearest, wrong):
    judge(charged_nanotokens, nearest)
    with pytest.raises(Violation, match="was charged"):
        judge(charged_nanotokens, wrong)
