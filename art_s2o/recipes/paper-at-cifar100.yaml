# The paper's AT+S²O on CIFAR-100, Linf.
base: paper-at
data: cifar100
alpha: 0.3
