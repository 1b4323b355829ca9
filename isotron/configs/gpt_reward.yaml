# Turn a GPT into a reward model, which scores the chosen completion above the rejected one.
defaults:
  - gpt_sft
  - _self_

recipe: gpt_reward

model:
  reward_head: true
  reward_position: auto # end_of_text or end_of_answer; auto is a restored reward model's, else end_of_text
  objective:
    _target_: isotron.losses.BradleyTerry
