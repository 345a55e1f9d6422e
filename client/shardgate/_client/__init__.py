"""What users hold: the limiters, their leases and the decorator."""
