"""From a graph to work on a device: fusion, scheduling, running and replay."""
