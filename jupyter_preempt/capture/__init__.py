"""Turns a cell and its kernel into a bundle."""
