"""The places where a trial can run.

A `Trial` is one run of one policy. A `Backend` takes it, starts its ranks, and returns a `TrialReport`. There are
three: `sandbox` emulates the network on the real clock, `virtual` does so inside kernels whose clock is virtual,
and `hosts` uses real machines. The first two run the same `emulation` server, and all three step their ranks
through the one `protocol`. The experiments decide what to run, and `validity` decides whether to trust the report.
"""
