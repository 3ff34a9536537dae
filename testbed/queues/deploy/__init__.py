"""Queues on a machine's real interfaces, where something was before and must be again.

A `Claim` saves a snapshot of an interface's qdiscs, attaches a queue, and later puts the snapshot back. script.py
writes a queue as plain tc commands instead.
"""
