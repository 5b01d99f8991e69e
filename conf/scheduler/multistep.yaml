_target_: runner.schedules.multistep
milestones: [50%, 75%]
gamma: 0.1
