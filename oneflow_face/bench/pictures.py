from oneflow_face.bench.loading import *  # noqa: F403
