"""One request across its buckets, from its turn to its last adjustment."""
