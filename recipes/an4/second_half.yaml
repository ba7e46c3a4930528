# The schedule shared by the joint run and the separately trained runs, with a new scene seed.
seed: 1
optimizer: {lr: 0.0015, cooldown: 0.8}
trainer: {max_steps: 1600, val_check_interval: 400}
