"""Throughput and memory of the real training step, beside its floor and a baseline."""
