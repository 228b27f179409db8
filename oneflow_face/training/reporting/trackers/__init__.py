"""TensorBoard and Sacred."""
