"""Unmodified scripts, which `testbed wrap` trains under a policy and `testbed profile --script` measures.

Nothing here runs the script. Python itself does, so the script has its own arguments, signals and tracebacks.
`launch` only adds a folder to PYTHONPATH, whose `sitecustomize` Python imports at its start. That waits until the
script has imported torch, and then installs the `stand_in` for DDP, or the profiler's `tracing`. The processes that
the script starts inherit the variables, so ranks that it makes itself are covered too.
"""
