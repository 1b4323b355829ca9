# Fine-tune a T5 on prompts and answers.
defaults:
  - parts/common
  - parts/t5
  - parts/records
  - _self_

recipe: t5_sft
