"""Updates per second and times to a target, for people."""

from testbed.analysis import training
from testbed.cli.console import show, show_table
from testbed.schema.result import Prediction, Result


def show_lossy(stored: Result | Prediction) -> None:
    if not (rates := training.rates(stored.policies)):
        return
    show()
    show_table([header.lower() for header in rates.headers], rates.rows, numeric=range(1, len(rates.headers) - 1))
    show()
    show("Lossy policies change the arithmetic, so they stand apart from the verdict.")
    if not stored.scenario.jobs[0].training:
        show("Replay cannot tell what that costs in convergence: measure it with --train.")
    elif isinstance(stored, Result) and (targets := training.targets(stored)):
        show()
        show_table([header.lower() for header in targets.headers], targets.rows, numeric=(1, 2, 3, 4))
