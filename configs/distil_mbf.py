"""A phone-sized student of a larger model, from a few thousand faces.

Set ofrecord_path and teacher.
"""

from easydict import EasyDict

config = EasyDict()
config.network = "mbf"
config.image_size = 64  # A third of the work of 112 pixels.
config.loss = "cosface"
config.loss_s = 32
config.sample_rate = 0.3
config.teacher = "teacher.onnx"
config.teacher_weight = 100  # Against loss_s=32, the teacher leads and the labels only help.

config.aug_level = 3
config.aug_strength = 0.5
config.min_random_scale = 0.95
config.max_random_scale = 1.1

config.batch_size = 32
config.optimizer = "adamw"
config.lr = 0.003
config.weight_decay = 0.2
config.lr_schedule = "polynomial"
config.warmup_epoch = 1
config.num_epoch = 32
config.clip_grad_norm = 5

config.val_targets = ["lfw_dev"]
config.val_every_epochs = 8
