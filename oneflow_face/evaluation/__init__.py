"""Verification protocols and rates."""
