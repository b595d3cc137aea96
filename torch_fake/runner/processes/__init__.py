"""The threads and processes of a run: how each joins it, reports to it and ends."""
