"""Operators and functions that need their own treatment with symbols."""
