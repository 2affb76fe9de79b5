"""What the runner asks of the machine, the operating system and the interpreter."""
