"""Describe datasets and models."""
