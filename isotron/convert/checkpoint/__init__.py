"""The format of a training checkpoint: tensors in `torch_dist` format, and a manifest with their checksums."""
