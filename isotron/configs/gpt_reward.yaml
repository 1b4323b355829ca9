# Turn a GPT into a reward model, which scores the chosen completion above the rejected one.
defaults:
  - gpt_sft
  - _self_

recipe: gpt_reward

model:
  reward_head: true
  objective:
    _target_: isotron.losses.BradleyTerry
  optim:
    lr: 2.0e-5
  data:
    train_ds:
      truncation_field: null # a judgement means nothing without its prompt
