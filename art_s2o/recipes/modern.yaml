# Wang et al. (2023), without S²O. Add their generated images with --extra-data FILE.npz --extra-generated.
data: cifar10
model: wrn_28_10_silu
norm_momentum: 0.01
mean: [0.4914, 0.4822, 0.4465]
std: [0.2471, 0.2435, 0.2616]
method: trades
beta: 5
alpha: 0
eps: 8/255
max_iter: 10
uniform_start: true
attack_batch_statistics: true
label_smoothing: 0.1
average: 0.995
average_statistics: false
extra_share: 0.7
epochs: 400
batch_size: 512
optimizer: nesterov
lr: 0.2
weight_decay: 5e-4
decay_norms: false
schedule: cosine
warmup: 0.025
crop: 4
flip: true
