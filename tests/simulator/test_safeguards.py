"""The simulator can fail: it catches the loss of each main safeguard."""

from itertools import islice

import pytest

from tests.simulator.oracle.violation import Violation
from tests.simulator.safeguards import REMOVALS
from tests.simulator.scenario import seeds_with
from tests.simulator.world import simulate

FOCUS_THAT_NEEDS = {
    "generation": "refund races",
    "incarnation": "deletions",
    "recent-use": "refund races",
    "moved-tokens": "lost replies",
    "refund-guard": "refund races",
    "valid-until": "lost replies",
    "unmetered-count": "overload: allow",
    "metered-held-to-unmetered": "overload: allow",
    "local-fraction": "overload: local",
}


def run(seed, focus):
    simulate(seed, operations=1000 if "overload" in focus else 200)


def first_over_admission(focus):
    """Any change to the product reshuffles a seed's events, so this searches."""
    for seed in islice(seeds_with(focus), 60):
        try:
            run(seed, focus)
        except Violation as violation:
            if violation.kind == "over-admission":
                return seed
    pytest.fail(f"no seed that presses on {focus} noticed")


@pytest.mark.parametrize("safeguard", REMOVALS)
def test_the_product_over_admits_without(safeguard):
    focus = FOCUS_THAT_NEEDS[safeguard]
    with REMOVALS[safeguard]():
        seed = first_over_admission(focus)
    run(seed, focus)  # which raises unless the removal was the cause
