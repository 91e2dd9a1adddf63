"""The decision model: render requests to paths, merge them into a forest, and read it in one pass."""
