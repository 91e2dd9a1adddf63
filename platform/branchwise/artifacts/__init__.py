"""Things in the storage: checkpoints, backbones and data sets, and the names that refer to them."""
