"""The config dialects of oneflow_face and arcface_torch."""
