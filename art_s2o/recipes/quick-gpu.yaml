# PreActResNet-18 in minutes on one GPU. It has not yet run on one, so its time and accuracy are unknown.
data: cifar10
model: preact_resnet18
mean: [0.4914, 0.4822, 0.4465]
std: [0.2471, 0.2435, 0.2616]
method: trades
eps: 8/255
max_iter: 3
eps_step: 4/255
eps_warmup: 5
awp: true
awp_warmup: 15
average: 0.995
epochs: 40
batch_size: 256
optimizer: nesterov
lr: 0.2
weight_decay: 5e-4
schedule: cosine
warmup: 0.1
crop: 4
flip: true
validation_interval: 10
