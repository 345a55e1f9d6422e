"""Leases with an id, which any process can repeat or adjust."""
