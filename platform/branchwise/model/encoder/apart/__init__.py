"""The `apart` layout: the state, the instructions and each option are encoded on their own."""
