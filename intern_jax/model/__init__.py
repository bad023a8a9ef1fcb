"""InternLM2 in Flax NNX."""
