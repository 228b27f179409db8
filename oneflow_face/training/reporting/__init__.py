"""What a run tells people and programs. Reporters run on rank 0."""
