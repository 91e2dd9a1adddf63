"""Finding out before the first step whether a machine can do every phase of a run."""
