# Does the quick recipe's lead hold, untuned, at another norm and on other data?
data: cifar10
validation_size: 3000
validation_steps: 1
arms:
  l2-two-steps: {base: two_steps.yaml, norm: L2, eps: 0.5}
  l2-quick: {base: quick, norm: L2, eps: 0.5}
  fashion-two-steps: {base: two_steps.yaml, data: fashion-mnist, eps: 0.1}
  fashion-quick: {base: quick, data: fashion-mnist, eps: 0.1}
evaluate: {weights: last, validation: true}
