"""Packing datasets as OFRecord parts, and unpacking them."""
