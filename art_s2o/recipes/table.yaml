# A small dense network on a table, in the table's own units. Give data and eps.
model: mlp
model_args: {features: 128}
bounds: {}
max_iter: 5
eps_warmup: 3
average: 0.99
epochs: 20
min_epoch: 2048
batch_size: null
optimizer: adamw
lr: 0.003
weight_decay: 0.05
schedule: linear
warmup: 0.1
validation_interval: 4
