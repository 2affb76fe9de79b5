"""Loads what a rented machine has written, without letting it choose what runs here."""
