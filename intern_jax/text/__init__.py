"""Tokenizers and the chat format."""
