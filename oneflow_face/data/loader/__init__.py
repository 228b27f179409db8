"""Training batches: their order, decoding and augmentation."""
