"""Whether a measurement can be trusted, and the scaling that makes it so.

A backend's report comes in as evidence, and `judge` runs every `Check` that this evidence serves. The checks live
by topic in `machine`, `overhead` and `network`, and in `hosts` and `command` for what only real hosts or `exec`
need. A new one is a class in one of those files. It is then judged, stored and reported with no further edit.

The scalers work the other way round. Before a run, they ask each overhead's check what it would find, and choose a
`--slow` and a `--thin` at which that is well within its limit.
"""
