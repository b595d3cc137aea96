"""Making up for the carrier: C++ sees `meta:N` where Python sees `cuda:N`."""
