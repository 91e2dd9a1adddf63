"""The `joint` layout: each question is one sequence, which holds its options and the state."""
