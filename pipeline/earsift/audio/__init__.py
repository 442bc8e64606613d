"""Audio decoding, log-mel frames, and the features computed from them."""
