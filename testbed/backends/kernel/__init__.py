"""The kernel of the virtual clock, which is built once on the user's machine.

`build` fetches and compiles Linux's source, and puts the kernel into the user's `cache`, where runs find it.
"""
