"""`usage` for a whole namespace."""

import csv
import io

import pytest

from shardgate import Limit


@pytest.fixture
def w(shardgate, single, capsys):
    """Use in the first and last hours of a December in Paris, and in the hours around it."""
    single.admin.set_limits([Limit.per_day("usd", 100)])
    single.admin.create_entity("=org")
    single.admin.create_entity("key", parent_id="=org", cascade=True)
    hours = ["2035-11-30T22:00Z", "2035-11-30T23:00Z", "2035-12-31T22:00Z", "2035-12-31T23:00Z"]
    for hour, amount in zip(hours, [1, 0.00015, 2, 4], strict=True):
        single.clock.set(hour)
        single.limiter.acquire("key", "r", {"usd": amount})
        single.aggregate()
    capsys.readouterr()  # the aggregator's metrics
    return single


@pytest.mark.parametrize("scope", ["", "-r '*'"])
def test_a_month_s_export_has_each_entity_and_its_parent(shardgate, w, scope):
    line = f"usage {scope} --month 2035-12 --tz Europe/Paris --by entity"
    [row] = csv.DictReader(io.StringIO(shardgate(f"{line} --csv").out))
    assert (row["start"], row["entity_id"], row["parent_id"], row["consumed"]) == (
        "2035-12-01T00:00:00+01:00",
        "key",
        "'=org",
        "2.00015",
    )
    [row] = shardgate(f"{line} --json").json
    assert (row["parent_id"], row["consumed"]) == ("=org", {"usd": 2.00015})
    assert "2.00015" in shardgate(line).out


def test_an_empty_export_is_still_valid(shardgate, w):
    assert shardgate("usage --month 2036-06 --json").json == []
    assert len(shardgate("usage --month 2036-06 --csv").out.splitlines()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [("--month 2035-13", "such as 2030-01"), ("--month 2035-12 --since 1d", "either --month")],
)
def test_a_bad_month_is_a_mistake(shardgate, options, message):
    result = shardgate(f"usage {options}")
    assert (result.code, result.out) == (2, "") and message in result.err


def test_help_says_that_until_is_exclusive(shardgate):
    assert "exclusive" in shardgate("usage --help").out
