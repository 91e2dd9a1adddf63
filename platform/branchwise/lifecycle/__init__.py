"""A version's life after training: calibrate, evaluate, judge and promote."""
