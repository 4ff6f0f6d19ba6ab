"""Declarations of weights, their variants, and how a declaration becomes a rank's tensors."""
