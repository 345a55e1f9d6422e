"""Amounts here are nanotokens. A shard may round one by up to a grain."""

TOKEN = 10**9
GRAIN = 10**6
