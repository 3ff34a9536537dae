"""The sandbox, and the emulated hosts and links inside it."""
