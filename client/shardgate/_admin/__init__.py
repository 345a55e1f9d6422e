"""Administration: policy, entities, buckets, usage and the audit trail."""
