"""The command line, which is a thin layer over `testbed.api`.

`main` is the entry point, and `app` lists the commands. They are grouped by what they do: `measure` compares
policies, `results` reads what is stored, `prepare` comes before a comparison, and `deploy` runs a user's own script
or interface. A command parses its flags, calls the work, and prints a `Page`.

Every command is imported at start-up, so each imports what is slow, or needs Linux, only when it runs.
"""
