_target_: spirals.SmallNet
width: 32
