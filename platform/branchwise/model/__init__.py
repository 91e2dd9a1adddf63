"""Decision models: what every family provides, and the families themselves. Nothing here reads a store."""
