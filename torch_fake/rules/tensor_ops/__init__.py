"""Rules for operators on tensors in general."""
