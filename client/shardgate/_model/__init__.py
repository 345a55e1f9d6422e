"""What every layer speaks of: limits, errors, statuses, events, and checks on arguments."""
