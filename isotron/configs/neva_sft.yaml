# Fine-tune the projector and the language model on conversations about images.
defaults:
  - parts/common
  - parts/neva
  - _self_

recipe: neva_sft

trainer:
  default_epochs: 1

model:
  mm_cfg:
    llm:
      freeze: false
  optim:
    weight_decay: 0.0
