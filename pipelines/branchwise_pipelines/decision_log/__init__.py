"""Reading a decision log: the one join of decisions to outcomes, and the log as a recipe's source."""
