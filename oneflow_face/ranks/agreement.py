from oneflow_face.ranks.group import require_same  # noqa: F401
