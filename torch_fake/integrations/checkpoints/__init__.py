"""Loading checkpoints without reading weights, and saving fakes without destroying real ones."""
