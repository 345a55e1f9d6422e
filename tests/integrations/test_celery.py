"""Errors that leave their process as a task's JSON result."""

import pytest
from celery import Celery

from shardgate import RateLimitExceeded, RequestTooLarge, ShardgateError


@pytest.fixture
def through_celery(sandbox, tmp_path):
    """Raises what a caller of `AsyncResult.get` would, and has the `stored` text."""

    def through_celery(amount):
        with pytest.raises(ShardgateError) as raised:
            limiter.acquire("ada", "api", {"rpm": amount})
        app.backend.mark_as_failure("task", raised.value)
        through_celery.stored = "".join(path.read_text() for path in tmp_path.iterdir())
        app.AsyncResult("task").get(timeout=10)

    limiter = sandbox.limiter()
    limiter.acquire("ada", "api", {"rpm": 2})
    with Celery(backend=f"file://{tmp_path}", set_as_current=False) as app:
        yield through_celery


def test_a_refusal_arrives_usable_and_with_nothing_of_the_bucket(through_celery):
    with pytest.raises(RateLimitExceeded) as arrived:
        through_celery(1)
    assert str(arrived.value) == "rate limit exceeded: retry in 30 s"
    assert arrived.value.retry_after_seconds == 30
    assert (arrived.value.statuses, arrived.value.headers()) == ((), {"Retry-After": "30"})
    assert '"exc_message": [30.0]' in through_celery.stored


def test_the_other_errors_keep_their_message(through_celery):
    with pytest.raises(RequestTooLarge, match="rpm"):
        through_celery(3)
