"""Unknown data that leaves a tensor, as a number, an array or shared memory."""
