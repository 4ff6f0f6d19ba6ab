"""Load each rank's share of a model's weights: right or refused."""
