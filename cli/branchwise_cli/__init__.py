"""The `branchwise` command: it parses, calls and prints. Heavy imports wait inside each command."""
