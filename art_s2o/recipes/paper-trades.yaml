# The paper's TRADES+S²O on CIFAR-10, Linf.
base: paper-at
model: wrn_34_10
method: trades
