"""One rank of a job, through torch.distributed itself. No other rank exists, and no socket is opened."""
