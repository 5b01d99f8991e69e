# No weight decay on biases and norms, whatever their names: the tensors of one dimension.
no_decay:
  match: ["*"]
  max_ndim: 1
  weight_decay: 0
