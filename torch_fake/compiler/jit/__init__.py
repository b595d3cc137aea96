"""`compile`: capturing a call, guarding it, and running what a backend has made of it."""
