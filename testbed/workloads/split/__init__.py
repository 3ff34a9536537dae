"""Split models: tensor, pipeline, expert and sharded parallelism. docs/parallelism.md has the user's view.

`sizing` turns what the user wrote into sizes and layers. `layout` says who talks to whom, `program` what each rank
does, and `plan` puts an ordinary scheduler in charge of each stage's gradients. `formulas` predicts the traffic
without simulation, and `workload` offers all this to the rest of the testbed.
"""
