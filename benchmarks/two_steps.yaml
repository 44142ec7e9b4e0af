# The small CNN with two attack steps, tuned for as many FLOPs as the quick recipe takes.
base: cpu
alpha: 0
eps_factor: 1.25
average: 0.97
epochs: 11
batch_size: 256
optimizer: muon
lr: 0.01
weight_decay: 0.1
warmup: 0.1
validation_interval: 11
