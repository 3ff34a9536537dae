"""Queues on a machine's real interfaces, where something was before and must be again.

A `Claim` saves a snapshot of an interface's qdiscs, attaches a queue, and later puts the snapshot back. A real host
sends more than training's traffic, so a `Split` shares the link between the queue and the rest, by the user's
`Selection`. The watcher decides which flows the queue ranks. script.py writes a queue as plain tc commands instead,
and unit.py as a service of systemd's.
"""
