"""`doctor`: whether a job will run here, found by ranks that are started as `train`'s are."""
