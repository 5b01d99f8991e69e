_target_: runner.models.gru
hidden: 6
channel_axis: null
