"""TensorBoard, Sacred, MLflow and Weights & Biases."""
