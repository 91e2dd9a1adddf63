"""The wire format and labelled records. Nothing here imports a machine-learning library."""
