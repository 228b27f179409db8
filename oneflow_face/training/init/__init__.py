"""How a job gets its first state: a checkpoint, pretrained weights, a grown head, a teacher."""
