# The paper's AT+S²O on CIFAR-100, L2.
base: paper-at-l2
data: cifar100
alpha: 0.3
