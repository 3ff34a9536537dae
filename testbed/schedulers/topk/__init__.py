"""Top-k compression: workers send only the largest values of their gradients, and keep the rest for later.

`base` has the plan and the schedulers with a fixed exchange and ratio, and `exchanges` the ways to send a top k.
`flexible` chooses the exchange as it runs, from what `sensing` finds, and `adaptive` also chooses the ratio.
`selection` finds a top k on the CPU. The code that needs torch is in `runtime/training/compression.py`.
"""
