"""Whether a version may take an alias: the policy, the evidence, the verdict and its report."""
