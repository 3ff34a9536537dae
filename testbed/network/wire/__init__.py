"""Delay, jitter and loss, on a hop of their own: by netem where the kernel has it, or else by a relay."""
