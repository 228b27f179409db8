"""The protocols that score a set. Each has a file here and an entry in `registry.py`."""
