"""How the readers and writers of each file format are saved. See `state.open_files`."""
