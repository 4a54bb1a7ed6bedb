"""The components of `distill predict` and `distill serve`: inputs, the log, model reloading and HTTP."""
