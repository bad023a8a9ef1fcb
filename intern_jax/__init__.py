"""InternLM2 in JAX."""
