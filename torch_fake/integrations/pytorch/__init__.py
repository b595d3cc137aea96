"""Adapters for the parts of torch that lie above its dispatcher."""
