"""CI's fixed seeds. `make soak` runs many more."""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from tests.simulator.scenario import FOCUSES, seeds_with
from tests.simulator.world import simulate
from tests.support.thorough import thorough

OPERATIONS = {
    "crowd": 1500,
    "prepaid crowd": 1500,
    "racing administrators": 60,
    "changing kinds": 120,
    "hardening shadows": 120,
}


def passes(seed, **overrides):
    """A broken promise raises. This adds that the oracle had something to judge."""
    counts = simulate(seed, **overrides).counts
    return counts["writes judged"] > 0 and counts["acquire: Ledger"] > 0


@pytest.mark.parametrize("mode", ["allow", thorough("local")])
def test_what_is_admitted_under_overload_is_judged(mode):
    seeds = islice(seeds_with(f"overload: {mode}"), 3)
    assert sum(simulate(seed).counts["unmetered grants judged"] for seed in seeds) > 10


@pytest.mark.parametrize(
    ("focus", "judged"),
    [("credits", "refusals for credits judged"), ("shadows", "shadow refusals judged")],
)
def test_refusals_by_credits_and_shadows_are_judged(focus, judged):
    calm = {"first_shard_count": 1, "on_unavailable": "block", "request_fraction": 0.1}
    assert simulate(next(seeds_with(focus)), operations=80, **calm).counts[judged] > 0


@pytest.mark.parametrize("focus", FOCUSES)
def test_the_promises_hold_under(focus):
    assert passes(next(seeds_with(focus)), operations=OPERATIONS.get(focus, 200))


MIXED_SEEDS = list(islice(seeds_with(None), 5))


@pytest.mark.parametrize("seed", [*MIXED_SEEDS[:2], *map(thorough, MIXED_SEEDS[2:])])
def test_the_promises_hold_in_a_mixed_world(seed):
    assert passes(seed, operations=200)


def test_the_short_cut_through_the_emulator_changes_nothing():
    seed = next(seeds_with("changing rates"))
    quick, full = (simulate(seed, short_cut=cut, operations=100) for cut in (True, False))
    assert (quick.fingerprint, quick.counts) == (full.fingerprint, full.counts)


def test_a_seed_replays_alike_in_any_process():
    seed, options = next(seeds_with("changing quotas")), ["--quiet", "--set", "operations=150"]

    def replay(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulator", "replay", str(seed), *options],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    assert replay("1") == replay("2")
