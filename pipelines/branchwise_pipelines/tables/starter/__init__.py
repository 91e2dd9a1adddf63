"""`branchwise init`: a first recipe, guessed from a file."""
