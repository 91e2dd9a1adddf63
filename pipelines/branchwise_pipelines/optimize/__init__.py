"""`branchwise models optimize`: a faster successor, at another precision or with fewer layers."""
