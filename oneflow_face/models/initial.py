from oneflow_face.models.build import initial_weights as initial_weights
