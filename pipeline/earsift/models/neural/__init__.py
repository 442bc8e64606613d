"""The convolutional network, the Whisper encoder, the fused model and its extension with new examples."""
