"""Small programs that are started with `python -c`, where this package is not installed."""
