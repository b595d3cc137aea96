"""Whether a model fits, with no script: a configuration goes in, and a report comes out."""
