"""The policy changes between two calls of one request."""

from shardgate import Admin, Limit
from shardgate._local import in_process
from shardgate.testing.virtual_time import Timeline, VirtualBackend
from tests.support.delays import script


def test_a_first_use_quota_is_removed_while_a_request_gathers_from_several_shards(
    shardgate_sandbox,
):
    """One shard's flow reads the new policy, and the others come back to find it read."""
    box, kept = shardgate_sandbox, Limit.quota("n", 1000, reset="month")
    own_timeline = VirtualBackend(Timeline(), in_process.perform)  # it acts within a call
    admin = Admin(box._table_name, clock=box.clock, transport=own_timeline)
    admin.set_limits([kept, Limit.quota("a", 100, reset="1h")])
    admin.grow_shards("e", "r", 4)
    surveys, changes, root_reads = [], [], []

    def reads_root(call):
        return surveys and call.operation == "GetItem" and "BUCKET#e#r#0" in str(call.params)

    def change_after_the_survey(call):
        if surveys and not changes:
            changes.append(admin.set_limits([kept]))
            admin.top_up("e", "r", {"n": 1})  # which brings shard 0 to the new policy
        if call.operation == "BatchGetItem" and "/BUCKET#" in str(call.params):
            surveys.append(call)
        if reads_root(call):
            root_reads.append(call)

    script(
        box,
        answer=change_after_the_survey,
        reply_seconds=lambda call: 0.05 if reads_root(call) and len(root_reads) > 1 else 0.002,
    )
    box.limiter().acquire("e", "r", {"n": 900, "a": 4})
    assert (len(root_reads) > 1, admin.status("e", "r").limits["n"].balance) == (True, 101)
