"""Errors, the user's line, assumptions, and the notes that qualify a verdict."""
