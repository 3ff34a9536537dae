"""`testbed sweep`: one comparison at every point of a grid.

`grid.py` reads the axes and resolves the points, with `ratios.py` to find their rates, and `forecast.py` predicts
them. `plan.py` works out which points are left, and on which clock. `run.py` measures those on this machine, or has
`slurm.py` send them to a cluster. `ledger.py` adds the points up to the stored result.
"""
