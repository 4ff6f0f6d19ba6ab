"""What bytes mean: the file formats that hold tensors."""
