from easydict import EasyDict

config = EasyDict()
config.ofrecord_path = "data"
config.network = "drawn_backbone:build"
config.image_size = 32
config.embedding_size = 8
config.loss_s = 16
config.sample_rate = 0.5

config.device = "cpu"
config.precision = "fp32"
config.graph = False
config.batch_size = 4
config.lr = 0.01
config.lr_schedule = "cosine"
config.total_steps = 12
config.log_every = 1
config.val_targets = ["unseen", "val"]
config.val_every = 6
