"""Reconciles what should run with what runs."""
