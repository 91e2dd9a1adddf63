"""All of the endpoint that touches Ray: Serve's deployments, and deploying them."""
