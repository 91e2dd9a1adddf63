"""The report on a version: one HTML file, and the sentences that the terminal shares with it."""
