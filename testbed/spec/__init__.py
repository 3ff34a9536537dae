"""What to run: typed scenarios, units and file readers."""
