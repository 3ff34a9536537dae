"""Top-k compression: workers send only the largest values of their gradients, and keep the rest for later.

`base` has the plan, the ways to exchange a top k, and the schedulers with a fixed exchange and ratio. Those in
`switching` choose as they run, from what `sensing` finds. `selection` finds a top k on the CPU. The code that needs
torch is in `runtime/training/compression.py`.
"""
