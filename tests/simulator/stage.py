"""What every simulated world stands on: a table, a network to it, and virtual time."""

import itertools
import logging
from collections import Counter
from contextlib import contextmanager

from tests.simulator.network import Network
from tests.simulator.oracle.violation import Violation
from tests.simulator.scenario import REPLICA_LAG_MS
from tests.simulator.timeline import Timeline


class Stage:
    def __init__(self, scenario, rng, store, trace):
        self.scenario = scenario
        self.rng = rng
        self.store = store
        self.counts = Counter()
        self.timeline = Timeline(scenario.start_seconds)
        self.network = Network(self)
        self._trace = trace
        self._numbers = itertools.count()

    @contextmanager
    def playing(self, arguments):
        logger = logging.getLogger("shardgate")
        logger.addFilter(self.on_log_record)
        try:
            yield
        except Violation as violation:
            violation.add_note(f"replay it with: python -m tests.simulator replay {arguments}")
            raise
        finally:
            logger.removeFilter(self.on_log_record)
            self.store.close()

    def log(self, *words):
        if self._trace:
            self._trace(self.timeline.seconds, words)

    def _settle(self):
        self.timeline.run()
        self.timeline.seconds += REPLICA_LAG_MS / 1000
