"""Files to labelled records in four splits, on Ray Data."""
