from oneflow_face.launch.launcher import run_job  # noqa: F401
