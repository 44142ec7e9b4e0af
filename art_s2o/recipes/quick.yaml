# The least time to a robust small CNN: two attack steps at a wider radius, Muon, one cycle and a weight average.
# So short a run hardly overfits, which leaves S²O and AWP nothing to cure.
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
