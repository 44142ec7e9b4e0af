# The paper's AT+S²O on CIFAR-10, L2.
base: paper-at
norm: L2
eps: 128/255
eps_step: 15/255
alpha: 0.1
