# The most robustness for 0.025 PFLOP: a lean network, one attack step at a wider radius, Muon and a weight average.
# So short a run hardly overfits, which leaves S²O and AWP nothing to cure.
base: cpu
model: lean_resnet
model_args: {width: 24, features: 128}
mean: [0.5]
std: [0.25]
method: fast
alpha: 0
label_smoothing: 0.1
eps_factor: 1.6  # 1.25, with no smoothing, gains five clean points and loses one and a half robust ones
eps_warmup: 1
average: 0.97
epochs: 7
batch_size: 256
optimizer: muon
lr: 0.01
weight_decay: 0.1
decay_norms: false
warmup: 0.1
validation_interval: 7
