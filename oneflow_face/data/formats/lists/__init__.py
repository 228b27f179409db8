"""Text tables of images, labels, landmarks and pairs."""
