# The demo: scikit-learn's 8 x 8 digits, which need no download.
data: digits
model: small_cnn
model_args: {width: 8, features: 64}
method: pgd
eps: 0.15
max_iter: 5
eps_warmup: 3
epochs: 25
batch_size: 64
optimizer: nesterov
lr: 0.1
schedule: linear
warmup: 0.2
validation_size: 150
validation_interval: 5
