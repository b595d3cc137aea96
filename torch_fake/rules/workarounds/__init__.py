"""Where torch treats a subclass, a tensor with no memory or a symbol in its own way."""
