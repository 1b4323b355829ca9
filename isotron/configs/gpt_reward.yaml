# Turn a GPT into a reward model, which scores the chosen completion above the rejected one.
defaults:
  - gpt_sft
  - _self_

recipe: gpt_reward

model:
  reward_head: true
  objective:
    _target_: isotron.losses.BradleyTerry
