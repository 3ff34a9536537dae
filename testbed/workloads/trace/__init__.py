"""A trace of torch.profiler as a workload.

`events` streams the file into tables of numbers. `clock` tells when each point of the program would have been
reached without communication. `steps` finds the training steps, and `layers` turns one of them into a workload.
"""
