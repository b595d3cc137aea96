"""Operator rules, a file per family. Each registers itself in the tables of `engine/operators.py`."""
