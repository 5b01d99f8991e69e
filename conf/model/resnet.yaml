_target_: runner.models.resnet
channels: 16
blocks: 1
