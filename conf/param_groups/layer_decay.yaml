# Each layer's rate is this share of the next one's, down from the head. And no_decay.
layer_decay:
  factor: 0.9
no_decay:
  match: ["*"]
  max_ndim: 1
  weight_decay: 0
