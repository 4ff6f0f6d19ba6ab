"""The entry points, and the destinations that they write a plan to."""
