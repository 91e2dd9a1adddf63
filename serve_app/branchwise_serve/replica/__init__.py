"""What runs in each model replica."""
