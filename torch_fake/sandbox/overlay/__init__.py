"""Copy-on-write files without the kernel: Python's own file functions are pointed at a union of two trees."""
