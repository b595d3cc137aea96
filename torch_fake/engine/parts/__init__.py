"""What a fake tensor is made of: a device, metadata, a storage's contents and their known value."""
