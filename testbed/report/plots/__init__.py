"""One file for each kind of figure. Each draws plain data on a `Sheet`."""
