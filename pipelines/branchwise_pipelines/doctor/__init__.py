"""Whether a cluster can do the work: checks on every node, and a tiny run to try it with."""
