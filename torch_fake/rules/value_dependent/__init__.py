"""Rules for operators whose results or errors depend on values."""
