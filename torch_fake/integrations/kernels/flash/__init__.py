"""flash-attn's interface, with the memory and the work of its kernels."""
