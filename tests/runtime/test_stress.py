import pytest

from tests.runtime.stress import check


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_nothing_wedges_the_limiter_or_makes_tokens(single, seed):
    assert check(single, seed, steps=60) > 100
