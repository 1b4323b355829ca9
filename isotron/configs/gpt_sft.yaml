# Fine-tune a GPT on prompts and answers.
defaults:
  - parts/common
  - parts/gpt
  - parts/records
  - _self_

recipe: gpt_sft

model:
  data:
    answer_only_loss: true
