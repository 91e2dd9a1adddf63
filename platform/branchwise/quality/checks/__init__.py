"""Checks of a model's mechanism and of its robustness."""
