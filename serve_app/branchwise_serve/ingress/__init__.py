"""What runs in the ingress for each request: HTTP, keys, dispatch and the decision log."""
