"""The kernel of the virtual clock, which is built once on the user's machine.

`build` compiles Linux's source in a `workshop`, and puts the kernel into the user's `cache`, where runs find it.
"""
