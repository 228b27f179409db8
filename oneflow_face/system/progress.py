from oneflow_face.system.console import *  # noqa: F403
