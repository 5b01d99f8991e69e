_target_: runner.models.resnet
channels: 16
blocks: 1
channel_axis: null
