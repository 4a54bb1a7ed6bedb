"""Readers of dataset layouts and annotation formats."""
