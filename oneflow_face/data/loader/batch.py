from oneflow_face.data.loader.loader import *  # noqa: F403
