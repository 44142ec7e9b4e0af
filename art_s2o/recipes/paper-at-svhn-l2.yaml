# The paper's AT+S²O on SVHN, L2.
base: paper-at-svhn
norm: L2
eps: 128/255
eps_step: 15/255
