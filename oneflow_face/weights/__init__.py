"""Trained weights on disk: model files, checkpoints and run folders."""
