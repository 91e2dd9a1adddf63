"""Measuring answers: metrics, calibration, costs and checks."""
