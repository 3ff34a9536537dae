"""Real training: a scheduler's plan, carried out on the gradients of a real model.

There are two ways in. A user's own script calls `wrap`, which traces the model and makes a plan on the spot.
`testbed compare --train` runs the `profiler` on a `task`, which each rank then trains in `backends/trainer`.

Either way, the model becomes a `replica`. Hooks on the backward pass put each bucket into the buffers of
`gradients` (or of `compression`, for top-k), and tell the `executor`, which runs the scheduler. The optimizer's
step does not wait for the network: `updates` defers it for each bucket, until a `guard` on that bucket's parameters
hears that they are needed again.
"""
