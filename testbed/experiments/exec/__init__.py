"""`testbed exec`: programs that the testbed did not write, on the emulated hosts.

Outside the sandbox, `setting` and `environment` prepare an order, `run` or `terminal` sends it, and `judge` checks
the report. Inside, `serve` builds the network for `ranks`, or for a `shell`.
"""
