"""Stored policy: its documents, how they merge, and each process's cache of them."""
