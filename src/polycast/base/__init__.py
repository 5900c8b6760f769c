"""Plumbing with no mathematics: errors, argument checks, files and progress."""
