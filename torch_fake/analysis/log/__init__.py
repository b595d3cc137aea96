"""The event log, the recorders that write it and the readers that price it."""
