"""Our own checkpoints, and Hugging Face import and export."""
