_target_: runner.models.gru
hidden: 6
