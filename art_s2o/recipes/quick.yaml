# The least time to a robust small CNN: two attack steps, the Muon optimiser, one cycle and a weight average.
# So short a run does not overfit, which leaves S²O and AWP nothing to cure.
base: cpu
alpha: 0
eps_warmup: 1.5
average: 0.97
epochs: 10
batch_size: 256
optimizer: muon
lr: 0.01
weight_decay: 0.1
warmup: 0.1
validation_interval: 10
