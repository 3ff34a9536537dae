"""The stored formats: the records of scenarios, results and sweeps, as they are written to JSON.

Files of every released format must open in every later release. So these records import nothing but `core` and each
other, and no change to the rest of the package can alter them. Add only fields with defaults, or add a migration.
docs/results.md describes the files.
"""
