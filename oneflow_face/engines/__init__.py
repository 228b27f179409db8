"""One training step, on one framework or another, behind `interface.py`."""
