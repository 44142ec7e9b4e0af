# The paper's AT+S²O on SVHN, Linf. Mirrored digits are not digits, so there is no flip.
base: paper-at
data: svhn
lr: 0.01
alpha: 0.3
flip: false
