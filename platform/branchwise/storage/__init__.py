"""Files and folders, on this machine's disk or in an object store."""
