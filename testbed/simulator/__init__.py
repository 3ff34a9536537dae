"""Predict iteration times without a network, by running the real programs and schedulers over fluid links.

`predict.Simulator` is the way in. It chooses each job's plan, and runs a `simulation` of the ranks over a `fabric`
of ports and queues. Emulated runs use the plans that are chosen here, but their trust never rests on agreement with
a prediction.
"""
