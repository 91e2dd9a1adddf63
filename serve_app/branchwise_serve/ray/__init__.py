"""All of the endpoint that touches Ray: its store, Serve's deployments, and deploying them."""
