"""Turns live objects into bytes and back."""
