# The paper's TRADES+AWP+S²O on CIFAR-10, Linf.
base: paper-trades
awp: true
awp_warmup: 10
