"""A WSGI app and a Celery task on one module-level limiter, which the master uses too."""

import contextlib
import os

from shardgate import Limit, RateLimiter, RateLimitExceeded

limiter = RateLimiter(os.environ["SHARDGATE_TABLE"], timeout=30)
limiter.acquire("at-import", "r", {"n": 1}, limits=[Limit.per_second("n", 1000)])


def attempt():
    try:
        limiter.acquire("e", "r", {"n": 3}).settle({"n": 1})
    except RateLimitExceeded:
        return "429 Too Many Requests"
    return "200 OK"


def app(environ, start_response):
    start_response(attempt(), [])
    return [b""]


if folder := os.environ.get("CELERY_FOLDER"):
    from celery import Celery
    from celery.exceptions import SoftTimeLimitExceeded

    celery = Celery(broker="filesystem://")
    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], folder)
    celery.conf.broker_transport_options = folders | {"polling_interval": 0.02}
    celery.conf.worker_prefetch_multiplier = 100

    @celery.task(name="attempt")
    def overrun_then_attempt(result_path):
        with contextlib.suppress(SoftTimeLimitExceeded):
            for _ in range(100_000):
                limiter.peek("e", "r")
        with open(result_path, "a") as results:
            print(attempt(), file=results)
