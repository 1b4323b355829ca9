"""What lets one engine run on each version of megatron-core, on each back end, and on the CPU."""
