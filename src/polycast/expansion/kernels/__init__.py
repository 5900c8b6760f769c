"""The compiled interpreter of expansion programs. Nothing here is compiled per model."""
