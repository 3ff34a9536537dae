"""Pins of the testbed's behaviour: its flags and API, predictions, reports, and times on the virtual clock.

They use only the `testbed` command and `testbed.__all__`, so moving code inside the package never edits them.
The virtual clock's are in tests/integration/test_pinned.py, where guests stay alive between runs.

The expected values are in recorded/. After an intended change of behaviour, record them again and read the diff:

    python -m tests.pinned.record                                  # all of them
    python -m tests.pinned.record tests/pinned/test_reports.py     # those that these arguments of pytest select

A prediction's parts are pinned as digests. To see what differs in one, give the command that the failure names with
`--json` in both versions, from inputs/.
"""
