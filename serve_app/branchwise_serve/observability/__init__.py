"""What the endpoint tells its operators."""
