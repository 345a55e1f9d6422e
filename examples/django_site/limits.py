import os

from shardgate import RateLimiter

limiter = RateLimiter(os.environ["SHARDGATE_TABLE"], timeout=10)
