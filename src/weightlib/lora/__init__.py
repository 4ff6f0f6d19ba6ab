"""Adapter variants, one file each."""
