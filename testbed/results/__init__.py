"""The stored format, its statistics and the verdict."""
