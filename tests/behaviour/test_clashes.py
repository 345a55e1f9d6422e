"""Two routes that pass `limits=` of different sizes under one name."""

import pytest

from shardgate import Limit

ONE = {"rpm": 1}
LOOSE, STRICT = [Limit.per_minute("rpm", 200)], [Limit.per_minute("rpm", 2)]


def alternate(box, calls, entities=("e",)):
    for entity in entities:
        for limiter, limits in calls:
            limiter.acquire(entity, "api", ONE, limits=limits)
            box.advance(60)


@pytest.mark.parametrize("loose", [LOOSE, None], ids=["passed", "stored"])
def test_one_warning_names_both_and_the_remedy(shardgate_sandbox, caplog, loose):
    box, limiter = shardgate_sandbox, shardgate_sandbox.limiter()
    box.admin().set_limits(LOOSE)
    alternate(box, [(limiter, loose), (limiter, STRICT)] * 5, entities="abc")
    (warning,) = caplog.messages
    assert "'rpm' on the resource 'api' between 2/minute and 200/minute" in warning
    assert "its own name" in warning


def test_routes_in_different_processes_each_hear_of_it(shardgate_sandbox, caplog):
    box = shardgate_sandbox
    alternate(box, [(box.limiter(), LOOSE), (box.limiter(), STRICT)] * 5)
    assert len(caplog.messages) == 2


@pytest.mark.parametrize("shard_count", [1, 4])
def test_a_change_of_limits_and_a_size_for_each_entity_are_no_clash(
    shardgate_sandbox, caplog, shard_count
):
    box, limiter = shardgate_sandbox, shardgate_sandbox.limiter()
    box.admin().grow_shards("a", "api", shard_count)
    alternate(box, [(limiter, LOOSE)] * 9 + [(limiter, STRICT)] * 9, entities="ab")
    assert caplog.messages == []
