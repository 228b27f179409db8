"""A few thousand faces on two ranks, in minutes on a CPU. Set ofrecord_path."""

from easydict import EasyDict

config = EasyDict()
config.network = "slim"
config.image_size = 48
config.embedding_size = 128
config.loss = "cosface"
config.loss_s = 16
config.loss_m3 = 0.2

config.aug_level = 3
config.aug_strength = 0.4
config.max_random_scale = 1.2
config.refresh_bn = True

config.device_num_per_node = 2
config.graph = False  # Compiling would take longer than it saves.
config.batch_size = 64
config.optimizer = "muon"
config.head_optimizer = "rowwise"
config.muon_lr = 0.05
config.lr = 0.004
config.weight_decay = 0.1
config.lr_schedule = "polynomial"
config.warmup_epoch = 0.5
config.num_epoch = 24

config.val_targets = ["lfw_dev"]
config.val_every_epochs = 24
config.checkpoint_every_epochs = 8
