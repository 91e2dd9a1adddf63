"""Templates and readouts that others defined: a chat model's, kev's and transformers'."""
