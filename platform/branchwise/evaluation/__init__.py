"""Judging a model: metrics and baselines, the cost of its actions, and checks of its mechanism."""
