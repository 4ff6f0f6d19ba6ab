"""Whole models: planning one rank's load, its result, and updating that in place."""
