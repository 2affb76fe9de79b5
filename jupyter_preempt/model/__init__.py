"""Jobs, their options and their states, and the pure rules between them."""
