"""gloo over Mininet, with netem and each of the kernel's own qdiscs."""

import testbed
from testbed.spec.presets import presets
from tests.support import write_scenario


def test_every_kernel_policy_carries_correct_all_reduces_over_netem(tmp_path):
    policies = [name for name in presets("policy") if name.startswith("kernel-")]
    text = '[[jobs]]\nworkload = "model.csv"\nworkers = 2\n[topology]\nrate = "20mbit"\ndelay = "10ms"'
    scenario = write_scenario(tmp_path, text, [200_000, 100_000], forward_ms=50, backward_ms=100)
    result = testbed.compare(
        scenario, policies=policies, slow=1, thin=1, repeats=1, iterations=1, out=tmp_path / "out"
    )
    kinds = set()
    for policy in result.policies:
        (repeat,) = policy.runs
        assert (repeat.wire.method, repeat.wire.overflowed) == ("netem", 0)
        assert repeat.wire.forwarded > 0
        assert repeat.evidence.updates_checked == 2 * 2 * 2
        assert repeat.evidence.bytes_low > 0.99
        assert not [doubt for doubt in repeat.doubts if "sum" in doubt or "read back" in doubt or "class" in doubt]
        # The last bucket's ring takes two round trips after the backward pass.
        assert policy.iteration_ms.median > 300 + 2 * 20
        kinds |= {tree.qdisc.kind for tree in repeat.queues.values()}
    assert kinds == {"prio", "sfq", "drr", "fq", "fq_codel", "cake"}
