"""The Ray Serve application: an HTTP ingress in front of autoscaled model replicas."""
