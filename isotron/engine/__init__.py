"""Everything that knows megatron-core, the device or the process groups."""
