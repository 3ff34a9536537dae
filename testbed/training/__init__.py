"""Real models: their gradients handed to a scheduler, their updates deferred, and their layers timed."""
