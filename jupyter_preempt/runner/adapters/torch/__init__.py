"""How PyTorch's objects are saved."""
