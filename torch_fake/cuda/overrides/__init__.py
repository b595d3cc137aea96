"""The ops that CUDA takes another way than the CPU does. `registry.py` loads them with the first tensor on a GPU."""
