from oneflow_face.launch.spec import JobSpec  # noqa: F401
