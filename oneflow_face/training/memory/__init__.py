"""Whether a job fits."""
