"""Find a dataset's faults, and read back what the user chose to do about them."""
