from contextlib import closing

import pytest

from tests.core.helpers import Item, shard
from tests.simulator.store import Store


@pytest.fixture
def stored():
    """Takes the arguments of `shard`, and puts that shard in a table of its own."""
    with closing(Store(short_cut=False)) as store:

        def put(*limits, **fields):
            state = shard(*limits, **fields)
            item = Item(store, state)
            item.put(state)
            return item

        yield put
