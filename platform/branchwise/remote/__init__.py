"""Calling another System One endpoint, as a teacher or as the model that a version escalates to."""
