"""Log-mel frames, and the features computed from them."""
