"""The backbones, and the registry that names them."""
