"""What runs in the driver, the process that starts a run and follows it."""
