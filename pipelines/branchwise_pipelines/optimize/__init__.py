"""`branchwise models optimize`: a faster successor, by its precision, its depth and a words tier."""

DEFAULT_MAX_LOSS = 0.5
