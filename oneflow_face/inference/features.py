from oneflow_face.evaluation.features import Health  # noqa: F401
