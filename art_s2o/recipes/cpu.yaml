# A small CNN on CIFAR-10 in minutes on a CPU.
data: cifar10
model: small_cnn
method: pgd
alpha: 0.75  # light and constant; the default would never set in, as this network does not overfit
eps: 8/255
max_iter: 2
eps_step: 6/255
eps_warmup: 2
average: 0.99
epochs: 12
batch_size: 128
optimizer: nesterov
lr: 0.2
weight_decay: 5e-4
schedule: linear
warmup: 0.25
flip: true
validation_interval: 3
