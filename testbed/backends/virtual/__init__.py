"""Trials on a virtual clock.

The emulation server runs inside a guest: a user-mode Linux kernel whose clock stands still while anything computes,
and jumps to the next timer when all is idle. Nothing that happens on the machine meanwhile can reach a result, so
guests run side by side. `guest` starts one and talks to it, `init` is its first process, `watch` notices from
outside when it goes wrong, `pool` shares the cores among guests, and `backend` puts these together.
"""
