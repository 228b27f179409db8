"""Training batches: their order, sampled rows and augmentation."""
