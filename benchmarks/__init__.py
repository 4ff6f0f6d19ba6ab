"""weightlib beside other loaders. `python -m benchmarks --help` lists the options."""
