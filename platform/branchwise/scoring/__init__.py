"""Answering rows with a loaded model, into the columns of `score` and of a DataFrame."""
