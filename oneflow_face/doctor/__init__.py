"""Whether a job will run here."""
