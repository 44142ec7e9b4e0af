# For art-s2o search, at the size of Guo et al. (2020), who published no search code. It takes GPU days.
base: paper-at
model: robnet_36_20_supernet
max_iter: 7
form: laplace
epochs: 100
schedule: cosine
weight_decay: 1e-4
candidates: 300
cells: free
keep: 0.1
finetune_epochs: 3
