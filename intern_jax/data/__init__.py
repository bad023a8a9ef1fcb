"""From users' text to packed, shuffled and mixed batches."""
