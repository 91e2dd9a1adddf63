"""Ray: connecting to it, sizing work for it, and all that touches its internals."""
