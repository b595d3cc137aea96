"""Watching Python run: what it reads becomes guards, and it is stopped before a change that cannot be taken back.

Nothing here imports torch. A `Policy` says what the objects and functions of a library are.
"""
