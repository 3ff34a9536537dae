"""The emulated network as a service, which is the same on both clocks.

The `server` builds a topology with Mininet and runs trials on it. It lives in a sandbox of namespaces or in a guest
kernel, and the `client` talks to it from the caller's process.
"""
