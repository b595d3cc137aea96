"""What several adapters share. Importing a file here declares no patch."""
