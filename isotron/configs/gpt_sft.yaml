# Fine-tune a GPT on prompts and answers.
defaults:
  - parts/common
  - parts/gpt
  - parts/records
  - _self_

recipe: gpt_sft

model:
  reward_head: null # null is the restored model's, else false
  reward_position: null # for a reward model; see gpt_reward
  data:
    answer_only_loss: true
    chat_template: null # a Jinja file; null is the tokenizer's
    chat_template_kwargs: {} # such as {enable_thinking: false}; a record's own arguments override these
    chat: false # true formats conversations with NeMo's markers
    chat_prompt_tokens:
      system_turn_start: <extra_id_0>
      turn_start: <extra_id_1>
      end_of_turn: "\n"
      end_of_name: "\n"
