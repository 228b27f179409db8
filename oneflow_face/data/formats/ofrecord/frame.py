from oneflow_face.data.formats.ofrecord.samples import *  # noqa: F403
