_target_: runner.models.mlp
hidden: 100
