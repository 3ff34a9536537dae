"""The sections of a page, with a file for each topic.

A section is a generator that turns a stored result into blocks, and yields nothing where it does not apply. Its
figures are drawn by the functions that follow it in its file.
"""
