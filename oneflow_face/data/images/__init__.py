"""Pixels: decoding and alignment."""
