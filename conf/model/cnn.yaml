_target_: runner.models.cnn
channels: 25
