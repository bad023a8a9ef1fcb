"""The device mesh, and how weights and tokens are spread over it."""
