"""Annotation formats that serve as masks, one for each file."""
