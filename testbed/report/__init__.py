"""What a stored result says, for the terminal and for HTML.

`comparison`, `sweep`, `bench`, `exec` and `traffic` each make a `Page` from one kind of result, out of their own
sections and those in `sections/`. Two renderers show a page: `terminal` in brief, and `html` in full, with its
figures. `write` turns results' folders into files.

Nothing here runs an emulation, and matplotlib is imported only when a figure is drawn.
"""
