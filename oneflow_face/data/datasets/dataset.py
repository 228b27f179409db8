from oneflow_face.data.datasets.ofrecord import OFRecordImages

Dataset = open_dataset = OFRecordImages
