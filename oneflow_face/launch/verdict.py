from oneflow_face.launch.result import STOPPED_EARLY, StoppedError  # noqa: F401
