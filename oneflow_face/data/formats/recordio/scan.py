from oneflow_face.data.formats.recordio.records import *  # noqa: F403
