# Madry et al.'s network and attack in small, for art-s2o capacity and art-s2o restarts.
data: fashion-mnist
model: small_cnn
model_args: {width: 8, features: 64, batch_norm: false}
alpha: 0
eps: 0.2
max_iter: 7
eps_warmup: 1
epochs: 3
train_size: 10000
batch_size: 50
optimizer: adam
lr: 0.001
weight_decay: 0
schedule: linear
validation_size: 0
on_collapse: ignore
