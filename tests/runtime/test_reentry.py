"""User code that calls the limiter from a finalizer, a log handler or a hook."""

import gc
import logging
import threading

import pytest

from shardgate import Limit, RateLimiter, RateLimiterUnavailable
from tests.support.thorough import thorough
from tests.support.wire import error
from tests.support.world import wait_until

ONE = {"n": 1}


def drop_a_stream(limiter):
    """It settles when the garbage collector gets to it, on whichever thread that is."""

    def stream(lease, cycle):
        try:
            yield
        finally:
            lease.settle(ONE)

    cycle = []
    cycle.append(stream(limiter.acquire("e", "r", {"n": 2}), cycle))
    next(cycle[0])


def drop_streams(where, now, threshold):
    gc.set_threshold(threshold)
    with RateLimiter(**where, clock=lambda: now) as limiter:
        for _ in range(400):
            drop_a_stream(limiter)
        gc.collect()


@pytest.mark.parametrize("threshold", [5, thorough(100)])
def test_every_dropped_stream_is_settled(w, program, threshold):
    program(drop_streams, threshold=threshold)
    assert w.balance("n") == 600


def leave_streams_to_the_end(where, now):
    gc.disable()
    limiter = RateLimiter(**where | {"timeout": 3600}, clock=lambda: now)
    for _ in range(5):
        drop_a_stream(limiter)


def test_streams_that_are_finalized_at_exit_do_not_hold_it_up(w, program):
    program(leave_streams_to_the_end)
    assert w.balance("n") == 990  # their charges stand


def limiter_that_runs(world, action, **options):
    """It runs `action` once in the middle of a step, as a finalizer might."""
    actions, results = [], []

    def clock():
        if actions and threading.current_thread() is not threading.main_thread():
            try:
                results.append(actions.pop()())
            except RateLimiterUnavailable as failure:
                results.append(failure)
        return world.clock()

    limiter = world.new_limiter(clock=clock, **options)

    def run():
        actions.append(action)
        limiter.acquire("other", "r", ONE)
        return results[0]

    return limiter, run


def test_a_settle_from_within_a_step_is_queued(w):
    limiter, run = limiter_that_runs(w, lambda: lease.settle({"n": 10}))
    lease = limiter.acquire("e", "r", {"n": 100})
    assert run() is None
    limiter.close()
    assert w.balance("n") == 990


def test_a_queued_settle_that_meets_an_outage_is_a_warning_and_can_be_repeated(w, caplog):
    limiter, run = limiter_that_runs(w, lambda: lease.settle({"n": 300}), timeout=1)
    lease = limiter.acquire("e", "r", {"n": 100})
    w.wire.on(lambda call: "BUCKET#e#" in call.key, error("ThrottlingException"), times=None)
    run()
    wait_until(lambda: caplog.records)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    w.wire.heal()
    lease.settle({"n": 300})
    assert w.balance("n") == 700


@pytest.mark.parametrize("mode", ["block", "allow"])
def test_an_acquire_from_within_a_step_follows_on_unavailable_at_once(w, mode):
    limiter, run = limiter_that_runs(
        w, lambda: limiter.acquire("e", "r", ONE), on_unavailable=mode, timeout=3600
    )
    result = run()
    assert result.degraded if mode == "allow" else "finalizer" in str(result)
    limiter.close()
    assert w.balance("n") == 1000


def test_a_settle_from_within_a_sandbox_s_step_is_queued(shardgate_sandbox, monkeypatch):
    box, perform = shardgate_sandbox, shardgate_sandbox._perform
    box.admin().set_limits([Limit.per_day("n", 100)])
    limiter = box.limiter()
    leases = [limiter.acquire("e", "r", {"n": 50})]
    monkeypatch.setattr(
        box, "_perform", lambda call: (leases and leases.pop().settle(ONE)) or perform(call)
    )
    limiter.acquire("e", "r", ONE)
    assert limiter.peek("e", "r").limits["n"].available == 98


@pytest.fixture
def on_log():
    class Handler(logging.Handler):
        def emit(self, record):
            self.action(record)

    handler, logger = Handler(), logging.getLogger("shardgate")
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)


def test_a_log_handler_may_call_the_limiter(w, on_log):
    leases = []
    on_log.action = lambda record: leases.append(w.limiter.acquire("logs", "r", ONE))
    w.admin.create_entity("org")
    w.admin.create_entity("e", "org", cascade=True)
    w.new_limiter().acquire("org", "r", {"n": 1000})
    is_refund = lambda call: "bs =" in call.params.get("ConditionExpression", "")  # noqa: E731
    w.wire.on(is_refund, error("AccessDeniedException"))
    assert w.admitted(1, ONE) == 0
    wait_until(lambda: leases)
    assert not leases[0].degraded


def test_many_records_neither_nest_in_a_handler_nor_all_fall_to_one_caller(w, on_log):
    emitters, logger = [], logging.getLogger("shardgate")

    def handle(record):
        emitters.append(threading.current_thread())
        limiter.peek("logs", "r")

    on_log.action = handle
    limiter, run = limiter_that_runs(w, lambda: [logger.warning("dropped") for _ in range(300)])
    run()
    wait_until(lambda: len(emitters) == 300)
    assert emitters.count(threading.main_thread()) <= 2


def test_close_emits_every_record_that_is_held(w, caplog):
    logger = logging.getLogger("shardgate")
    limiter, run = limiter_that_runs(w, lambda: [logger.warning("dropped") for _ in range(8)])
    run()
    limiter.close()
    assert len(caplog.records) >= 7  # the thread that stands in for callers may be on one


def test_a_log_handler_that_blocks_holds_up_no_flow(w, on_log):
    entered, gate = threading.Event(), threading.Event()
    on_log.action = lambda record: entered.set() or gate.wait(60)
    limiter = w.new_limiter(prepay_seconds=0.05)
    w.wire.on(
        lambda call: "bs =" in call.params.get("ConditionExpression", ""),
        error("AccessDeniedException"),
    )

    def leave_a_block_to_lapse():
        for _ in range(9):
            limiter.acquire("e", "r", ONE)

    threading.Thread(target=leave_a_block_to_lapse).start()
    assert entered.wait(30)
    try:
        assert not limiter.acquire("other", "r", ONE).degraded
    finally:
        gate.set()


def test_a_hook_may_call_the_limiter(w):
    def on_event(event):
        if event.entity_id == "e":
            limiter.acquire("audit", "r", ONE)

    limiter = w.new_limiter(on_event=on_event)
    limiter.acquire("e", "r", ONE)
    assert w.balance("n", "audit") == 999
