"""The vocabulary that every other package shares, and that depends on none of them.

A rank follows a `program`, its scheduler answers with `actions`, and what happened is its `timeline`. Beside these
are units, errors, limits, progress, and a few helpers for files, threads and Linux.
"""
