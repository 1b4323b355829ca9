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
  normalize_embeddings: null # what model.embed and an export give; null is as in the restored model, else true
  similarity_scale: 20.0 # times the cosines
  recall_at: [1, 5, 10]
  global_batch_size: 32
  data:
    text_key: null # query or anchor
    text_pair_key: null # pos_doc or positive
