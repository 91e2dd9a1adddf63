"""What runs outside the endpoint, and calls it."""
