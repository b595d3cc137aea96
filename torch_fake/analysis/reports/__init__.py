"""A profile's findings, as data, for a terminal and as a page."""
