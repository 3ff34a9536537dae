"""Pages and figures, made from stored results alone."""
