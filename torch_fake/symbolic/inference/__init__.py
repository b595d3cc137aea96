"""A miss with symbolic sizes: running a rule on symbols, probing its formulas, and proving guards away."""
