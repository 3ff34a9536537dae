"""`testbed exec`: the user's own programs on the emulated hosts.

In the caller's process, `setting.py` resolves the network and prepares the environment, and `client.py` sends an
order to a sandbox, passes its output on and stores the result. `order.py` holds what passes between the two.
Inside the sandbox, `server.py` builds the network and runs the command on every host, or a shell or Mininet's CLI.
`on.py` is the shell's command for reaching another node.
"""
