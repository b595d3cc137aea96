"""Deferred initialisation: a mode records how each storage was made, and `materialize` replays that."""
