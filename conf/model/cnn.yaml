_target_: runner.models.cnn
channels: 25
channel_axis: null
