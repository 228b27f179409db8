from oneflow_face.launch.rank import keep_freed_memory  # noqa: F401
