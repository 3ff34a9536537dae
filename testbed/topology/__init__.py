"""The shape of the network: which hosts and switches there are, and how they are linked.

A shape comes from a built-in generator, a list of links in a topology file, or a user's Mininet file. Each gives a
`Graph`, which is checked and filled in with link settings to make the stored `Topology`. The package also places
ranks on hosts and gives them addresses. Nothing here touches the kernel.
"""
