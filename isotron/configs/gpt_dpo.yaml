# Teach a GPT to prefer the chosen completion of a prompt to the rejected one.
defaults:
  - gpt_sft
  - _self_

recipe: gpt_dpo

trainer:
  default_epochs: 1

model:
  objective:
    _target_: isotron.losses.DPO
    beta: 0.1
