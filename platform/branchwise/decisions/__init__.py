"""The decision log: what an endpoint answered, and how it turned out."""
