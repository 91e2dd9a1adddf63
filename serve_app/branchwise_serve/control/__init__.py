"""What decides which version answers: routes, rollouts, canaries and autoscaling."""
