"""Learning from a decision log: its decisions joined to their outcomes."""
