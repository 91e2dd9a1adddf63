"""The token tree: the family of causal language models, whose questions branch off one shared state."""
