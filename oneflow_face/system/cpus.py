from oneflow_face.system.resources import *  # noqa: F403
