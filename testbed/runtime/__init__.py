"""What runs inside a rank. The backends start the ranks' processes, and those use this package and torch.

`lanes` carries transfers over gloo. `replay` runs a rank's program with timers in place of compute, on the checked
values of `buffers`. `training` runs the same program with a real model. `trial` holds the order that a backend is
given, and the reports that come back.
"""
