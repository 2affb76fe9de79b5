"""What the runner keeps on disk: pieces, checkpoints, events and the working directory."""
