"""Split models: tensor, pipeline, expert and sharded parallelism. docs/parallelism.md has the user's view.

`sizing` turns what the user wrote into sizes and layers, and `bandwidths` reads --costs. `layout` says who talks to
whom, and `plan` what each rank does. `workload` offers all this to the rest, and predicts the traffic by formulas.
"""
