"""Encoders, such as BERT: small bidirectional models for questions that recur."""
