"""Rules for the kernels of layers, losses and optimizers."""
