"""The derivative transform, from a graph to a graph."""
