"""The emulated network in the kernel, which knows nothing of models or schedulers.

`build` makes Mininet's nodes and links, `tcp` sets up the hosts, and `wire` adds delay and loss through `netem` or
the `relay`. The `recorder` captures packets. All of it happens inside `namespaces` or a guest kernel, so the
machine's own network is never changed. The queues on the ports come from `testbed.queues`.
"""
