"""small_faces with larger images, stronger augmentation and more epochs. Set ofrecord_path."""

from easydict import EasyDict

from . import small_faces

config = EasyDict(small_faces.config)
config.image_size = 64
config.aug_strength = 0.6
config.aug_erase = 0.25
config.num_epoch = 48
config.val_every_epochs = 48
