"""What a stored result says, for the terminal and for HTML. Nothing here runs an emulation.

`comparison`, `sweep`, `bench`, `exec` and `traffic` each make a `Page` from one kind of result. A page is a list of
sections, and a section is a generator of blocks, which yields nothing where it does not apply. Each larger topic
has a file for its sections and their figures: `gain`, `shares`, `timelines`, `training`, `lossy`, `split`,
`method` and `trust`. `terminal` prints a page in brief, and `write` stores it in full, as HTML.
"""
