"""The emulated network in the kernel, which knows nothing of models or schedulers.

`probes` tries what it needs of the kernel, `build` makes Mininet's nodes and links and sets up TCP, `wire` adds
delay and loss, and the `recorder` captures packets. All of it happens inside `namespaces` or a guest kernel, so the
machine's own network is never changed. The queues on the ports come from `testbed.queues`.
"""
