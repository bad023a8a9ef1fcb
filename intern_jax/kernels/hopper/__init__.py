"""Flash attention for Hopper GPUs, in Pallas (Mosaic GPU). docs/hopper-kernel.md explains the design."""
