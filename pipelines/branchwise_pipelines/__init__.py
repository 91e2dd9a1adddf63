"""Ray Data and Ray Train jobs: from a recipe to a registered model."""
