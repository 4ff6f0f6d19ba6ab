"""Records what an engine does with tensors that have not been read yet."""
