"""Benchmarks: intern_jax beside its peers, in one run."""
