from tests.runtime.stress import check


def test_nothing_wedges_the_limiter_or_makes_tokens(single):
    assert check(single, 0, steps=60) > 100
