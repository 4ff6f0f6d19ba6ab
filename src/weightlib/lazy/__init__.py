"""Descriptions of tensors that have not been read yet. Nothing here touches data."""
