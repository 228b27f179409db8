from oneflow_face.data.formats.dataset_folder import *  # noqa: F403
