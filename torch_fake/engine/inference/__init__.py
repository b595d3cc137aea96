"""Working out what a call does, on meta tensors."""
