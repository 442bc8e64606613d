"""Training that needs PyTorch: the convolutional network, and the pretrained encoder that it can distill."""
