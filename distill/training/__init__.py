"""The training function and its parts."""
