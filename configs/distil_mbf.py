"""A phone-sized student of a larger model, from a few thousand faces.

Set ofrecord_path and teacher.
"""

from easydict import EasyDict

from . import small_faces

config = EasyDict(small_faces.config)
config.teacher = "teacher.onnx"
config.teacher_weight = 100  # Against loss_s=32, the teacher leads and the labels only help.
config.device_num_per_node = 1
config.lr = 0.003

config.aug_strength = 0.5
config.min_random_scale = 0.95
config.max_random_scale = 1.1

config.num_epoch = 32
