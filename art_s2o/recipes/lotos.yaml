# Three small CNNs without BatchNorm, clipped and tied by LOTOS, on clean data as its authors train them.
data: cifar10
model: small_cnn
model_args: {batch_norm: false}
members: 3
mean: [0.4914, 0.4822, 0.4465]
std: [0.2471, 0.2435, 0.2616]
method: clean
alpha: 0
eps: 0.04
spectral_limit: 1
lotos: 0.2
lotos_mal: 0.3  # in layers this narrow, members stay under the authors' 0.8 by themselves
epochs: 5
optimizer: nesterov
lr: 0.05
schedule: linear
warmup: 0.15
flip: true
validation_interval: 5
