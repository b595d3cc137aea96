"""What keeps a dry run dry: it reads real files and the network, and changes neither.

`launch`, `policy`, `kept`, `addresses` and `linux` do not import torch: they start before any thread does.
"""
