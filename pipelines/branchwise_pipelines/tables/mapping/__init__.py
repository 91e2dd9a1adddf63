"""What a source means by a row: its state, its questions and their answers."""
