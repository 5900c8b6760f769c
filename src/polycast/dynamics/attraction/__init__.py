"""Regions of attraction, proved with a Lyapunov function."""
