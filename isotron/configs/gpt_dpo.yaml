# Teach a GPT to prefer the chosen completion of a prompt to the rejected one.
defaults:
  - gpt_sft
  - _self_

recipe: gpt_dpo

model:
  objective:
    _target_: isotron.losses.DPO
    beta: 0.1
