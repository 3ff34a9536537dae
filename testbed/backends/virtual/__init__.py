"""The backend whose clock is virtual.

The emulation server runs inside a guest: a user-mode Linux kernel whose clock stands still while anything computes,
and jumps to the next timer when all is idle. Nothing that happens on the machine meanwhile can reach a result, so
guests run side by side. `backend` shares the cores among guests, `guest` starts one and talks to it through a
`mailbox`, `init` is its first process, and `watch` notices from outside when it goes wrong.
"""
