"""From a program to an FX graph: `trace` and `propagate`."""
