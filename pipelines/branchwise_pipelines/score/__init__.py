"""Offline scoring: unlabelled rows in, a file of answers for each chunk out."""
