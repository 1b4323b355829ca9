# Fine-tune a BERT to embed a query near its document, against all documents of the global batch.
defaults:
  - parts/common
  - parts/bert
  - parts/records
  - _self_

recipe: bert_embed

model:
  task: embed
  pooling: null # mean, cls, max or lasttoken; null is the restored model's, else mean
  normalize_embeddings: null # for model.embed and exports; null is the restored model's, else true
  similarity_fn_name: null # cosine, dot, euclidean or manhattan; null is the restored model's, else cosine
  similarity_scale: null # multiplies similarities; null is 20, or 1 for non-cosine ones of unnormalized vectors
  prompts: {} # such as {query: "query: ", document: "passage: "}; these override the restored model's by name
  default_prompt_name: null # the prompt that model.embed adds; null is the restored model's, and "" is none
  include_prompt: null # whether the prompt's tokens are pooled; null is the restored model's, else true
  min_positive_score: null # the lowest label or score of a right document; null is 0.5, for values from 0 to 1
  recall_at: [1, 5, 10]
  global_batch_size: 32
  data:
    text_key: null # the query's field; null tries query and anchor
    text_pair_key: null # the document's field; null tries pos_doc and positive
    special_tokens_as_text: false # [SEP] in a text becomes that token, as in sentence-transformers
