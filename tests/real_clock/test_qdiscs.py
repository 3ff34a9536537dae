"""The machine's own kernel may lack some qdiscs."""

import pytest

from testbed.core.errors import RunError
from testbed.queues import QUEUES
from testbed.queues.base import Fifo
from testbed.queues.tc.attachment import PROBES
from tests.queues.wire import SHAPER, Wire, sandboxed
from tests.support import run, run_json, write_scenario


@sandboxed
def test_a_probe_passes_exactly_when_its_queue_starts():
    wire = Wire()
    for queue in (queue for queue in QUEUES.values() if queue.needs):
        try:
            PROBES[queue.needs]()
        except RunError:
            with pytest.raises(RunError, match="the kernel refused"), wire.queue(queue()):
                pass
        else:
            with wire.queue(queue()):
                pass
        with wire.queue(Fifo(), SHAPER):  # nothing was left in its way
            pass


def test_a_missing_qdisc_is_refused_with_the_nearest_policy(tmp_path):
    present = {check["name"]: check["ok"] for check in run_json("doctor")["checks"]}["the cake qdisc"]
    scenario = write_scenario(tmp_path, '[[jobs]]\nworkload = "model.csv"\n[topology]\nrate = "100mbit"')
    done = run(
        "compare", scenario, "--policy", "kernel-cake", "--repeats", 1, "--slow", 1, "--clock", "real", cwd=tmp_path
    )
    assert done.returncode == (0 if present else 2)
    assert present or "The nearest policy that runs here is net-fair" in done.stderr
