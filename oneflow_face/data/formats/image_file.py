from oneflow_face.data.images.file import *  # noqa: F403
