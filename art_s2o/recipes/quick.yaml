# The least time to a robust small CNN: two attack steps, one cycle and a weight average.
# So short a run does not overfit, which leaves S²O and AWP nothing to cure.
base: cpu
alpha: 0
validation_interval: 12
