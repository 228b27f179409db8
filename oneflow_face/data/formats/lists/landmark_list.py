from oneflow_face.data.formats.lists.image_list import *  # noqa: F403
