# Teach a GPT from completions that are each labelled good or bad.
defaults:
  - gpt_sft
  - _self_

recipe: gpt_kto

trainer:
  default_epochs: 1

model:
  objective:
    _target_: isotron.losses.KTO
    beta: 0.1
    desirable_weight: 1.0
    undesirable_weight: 1.0
