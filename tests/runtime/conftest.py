from functools import partial

import pytest

from shardgate import Limit
from tests.support.programs import run_program


@pytest.fixture
def w(single):
    single.admin.set_limits([Limit.per_day("n", 1000)])
    return single


@pytest.fixture
def program(single):
    """Runs a function in a new process, and gives it the arguments of a limiter on this table."""
    where = {"table_name": single.table, "endpoint_url": single.wire.url, "timeout": 20}
    return partial(run_program, where=where, now=single.clock())
