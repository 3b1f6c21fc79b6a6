"""Looking into the user's functions, for what a seed or a worker process must know about them."""
