"""Attention and the output loss, as one device computes them."""
