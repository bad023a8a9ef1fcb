"""Conversations with a model that can call functions and run code."""
