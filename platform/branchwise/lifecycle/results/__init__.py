"""What each step of a version's life returns."""
