"""What drives flows in a real process: one thread that owns them, and the ways to DynamoDB."""
