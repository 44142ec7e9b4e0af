# Does S²O make a network more robust? The small CNN with paired seeds, at the last epoch, on held-out training images.
# The paper's schedule in small: with few images and no augmentation it overfits robustly.
data: cifar10
model: small_cnn
eps: 8/255
max_iter: 2
eps_step: 6/255
eps_warmup: 2
epochs: 20
batch_size: 64
optimizer: momentum
lr: 0.1
weight_decay: 5e-4
schedule: step
milestones: [0.45, 0.75]
train_size: 4000
validation_size: 5000
validation_interval: 20
validation_steps: 1

arms:
  overfits: {}
  trades: {method: trades}
  short: {train_size: null, epochs: 2, eps_warmup: 0.5, schedule: linear, warmup: 0.25, flip: true}
grid:
  alpha: [0, null]
seeds: [1, 2, 3, 4, 5]
evaluate: {weights: last, validation: true}
