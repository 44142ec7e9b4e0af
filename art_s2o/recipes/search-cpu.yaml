# For art-s2o search: three narrow cells at half the resolution, within an hour on a CPU.
base: cpu
model: robnet_16_3_s2_supernet
epochs: 2
eps_warmup: 1
average: 0
lr: 0.1
batch_size: 64
validation_steps: 5
candidates: 48
keep: 0.5
recalibration_size: 512
fsp_size: 128
finetune_size: 3072
finetune_epochs: 1
finetune_lr: 0.02
