"""`FakeTensor`, its storage, and the ways to make and read one."""
