"""Finding a dataset's faults, and reading back what the user chose to do about them."""
