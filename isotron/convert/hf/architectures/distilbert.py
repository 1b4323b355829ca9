"""DistilBERT: a BERT without token types, whose classifier starts with a dense layer and a ReLU."""

from dataclasses import replace
from itertools import chain

from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.tables import activation_key, fixed_keys, joined, renamed_keys

_MODULES = bert_like.Modules(
    body="distilbert",
    word_head="vocab_projector",
    word_dense="vocab_transform",
    word_norm="vocab_layer_norm",
    word_output="vocab_projector",
    sentence_head=None,
    classifier_dense="pre_classifier",
    classifier_output="classifier",
    has_pooler=False,
    layers=bert_like.LayerNames(
        stack="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        projection="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp=("ffn.lin1", "ffn.lin2"),
        mlp_norm="output_layer_norm",
    ),
)
_DROPOUT_FIELDS = {
    "hidden_dropout": ("dropout",),
    "attention_dropout": ("attention_dropout",),
    "classify_dropout": ("seq_classif_dropout",),
}
_KEYS = joined(
    renamed_keys(num_layers="n_layers", hidden_size="dim", ffn_hidden_size="hidden_dim", num_attention_heads="n_heads"),
    activation_key("activation"),
    fixed_keys(model_type="distilbert", transformer_block_type="post_ln", layernorm_epsilon=1e-12),
    fixed_keys(num_tokentypes=0, pooler_activation="relu", attention_output_dropout="none"),
    # Sinusoidal positions only initialize the position embeddings, which are stored and trained like any others.
    inert_fields=("sinusoidal_pos_embds", "tie_weights_", "qa_dropout", *chain(*_DROPOUT_FIELDS.values())),
)

FAMILY = replace(
    bert_like.family("DistilBert", _MODULES, _KEYS, sizes=joined()),
    dropout_fields=_DROPOUT_FIELDS,
    usual_dropout={"classify_dropout": 0.2},
)
