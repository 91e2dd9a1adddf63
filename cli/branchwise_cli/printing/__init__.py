"""Printing results. Each module registers its own kinds with `print_result`."""

from branchwise_cli.printing import evaluations as evaluations
