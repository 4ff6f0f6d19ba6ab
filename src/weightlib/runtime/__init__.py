"""Turns lazy tensors into data. Nothing here knows a format or a family."""
