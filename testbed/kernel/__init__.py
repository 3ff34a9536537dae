"""The user-mode Linux kernel whose clock is virtual: how it is configured, built and found again."""
