"""What a step would cost on GPUs that the user does not have, and which layout costs least."""
