_target_: runner.models.gpt
width: 128
layers: 2
heads: 4
dropout: 0
