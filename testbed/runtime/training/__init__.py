"""Real training: a scheduler's plan, carried out on the gradients of a real model.

There are two ways in. A user's own script calls `wrap`, whose `planning` traces the model and makes a plan on the
spot. `testbed compare --train` runs the `profiler` on a `task`, which each rank then trains in `backends/trainer`.

Either way, the model becomes a `replica`, behind which an `exchange` follows the plan. Hooks on the `backward` pass
put each bucket into the buffers of `gradients` (or of `compression`, for top-k), and tell the `executor`, which
runs the scheduler. From a GPU, `staging` takes them to the host and back.

The optimizer's step does not wait for the network. `optimizers` and `lazy_gradients` hand their work to `updates`,
which defers it for each bucket, until a `guard` on that bucket's parameters hears that they are needed again.
`opaque` deals with compiled code, which must not meet a guard.
"""
