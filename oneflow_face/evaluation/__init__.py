"""Scoring a model on evaluation sets, for a training run and for `eval`."""
