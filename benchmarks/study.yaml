# The paper's schedule in small. With few images and no augmentation it overfits robustly.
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
