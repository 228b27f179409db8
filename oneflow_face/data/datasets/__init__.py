"""Labelled images, addressed by row."""
