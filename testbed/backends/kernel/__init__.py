"""The kernel of the virtual clock, which is built once on the user's machine.

It is user-mode Linux, a kernel that runs as an ordinary process, with the option that makes its clock virtual.
`build` fetches and compiles Linux's source, and puts the kernel into the user's `cache`, where runs find it.
"""
