"""`doctor --exercise`: does the real table answer as shardgate expects?"""
