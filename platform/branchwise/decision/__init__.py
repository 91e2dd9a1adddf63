"""From logits to decisions, on numpy alone: calibration, the guard, costs and tiers."""
