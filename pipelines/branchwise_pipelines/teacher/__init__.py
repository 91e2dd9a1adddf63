"""Asking a teacher, which is a model or an endpoint, and keeping its answers."""
