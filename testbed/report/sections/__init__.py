"""One file for each topic. Each turns a stored result into blocks, or into none if it has nothing to say."""
