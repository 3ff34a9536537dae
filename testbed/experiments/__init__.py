"""The commands that measure: `compare`, `bench`, `exec`, `sweep`, and `compare` on real hosts.

This package joins all the others. Begin with `compare.py`, which is the whole pipeline in order. It takes three
parts that the other commands share: `platforms.py` says where a scenario runs, `trials.py` runs and checks its
trials, and `lifecycle.py` stores the result, however the measurement ends.
"""
