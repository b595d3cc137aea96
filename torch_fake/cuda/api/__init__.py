"""What `torch.cuda` and its relatives answer."""
