"""Topologies: the generators, and the readers that turn a file or a Mininet class into a checked graph."""
