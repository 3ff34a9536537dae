"""The built-in models. Each `setup` is what a user would write."""
