"""Measuring answers: metrics, calibration, the guard, costs and checks."""
