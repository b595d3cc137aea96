"""Branches and sizes that depend on unknown data: the way that the run takes, and the trial of the other."""
