"""The errors that both writers raise. `shardgate` exports them under their public names."""


class ShardgateError(Exception):
    """The base of every error that shardgate raises, bad arguments aside."""


class ConfigurationError(ShardgateError):
    """Retrying will not help: no table, no access, an undefined limit, a newer format."""

    _aws_code = ""  # if an error from AWS caused it


class NewerFormat(ConfigurationError):
    """An item was written by a later release."""


class RateLimiterUnavailable(ShardgateError):
    """DynamoDB gave no usable answer in time."""
