# Train the projector between a frozen vision tower and a frozen language model.
defaults:
  - parts/common
  - parts/neva
  - _self_

recipe: neva_pretrain

trainer:
  default_epochs: 1

model:
  optim:
    lr: 2.0e-3
    weight_decay: 0.0
  data:
    conv_template: plain
