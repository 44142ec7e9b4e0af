# The S²O paper's AT+S²O on CIFAR-10, Linf, with the form and strength of the authors' code.
data: cifar10
model: preact_resnet18
method: pgd
eps: 8/255
norm: Linf
max_iter: 10
form: soft-label
epochs: 200
batch_size: 128
optimizer: momentum
lr: 0.1
weight_decay: 5e-4
schedule: step
milestones: [0.5, 0.75]
crop: 4
flip: true
