"""Run a comparison: ranks, watchdog, scaling and trust."""
