"""Running without AWS: the emulator, and the aggregator on its stream."""
