"""Moves weights from trainers and replicas to servers: only the slices that each rank keeps, or only their changes."""
