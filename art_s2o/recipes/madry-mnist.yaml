# The threat model and attack of Madry et al. (2018) on MNIST, with our small CNN.
data: mnist
model: small_cnn
method: pgd
eps: 0.3
max_iter: 40
eps_step: 0.01
eps_warmup: 3
validation_steps: 40
epochs: 30
batch_size: 50
optimizer: adam
lr: 1e-3
weight_decay: 0
schedule: cosine
