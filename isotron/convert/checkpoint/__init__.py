"""A training checkpoint on disk: tensors in the `torch_dist` format, and a manifest that vouches for them."""
