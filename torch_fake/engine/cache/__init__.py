"""The dispatch cache: keys, and the plans that are stored under them."""
