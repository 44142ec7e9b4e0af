# The paper's AVMixup+S²O on CIFAR-10, Linf. The authors released no code for this one.
base: paper-at
model: wrn_34_10
method: avmixup
alpha: 0.3
