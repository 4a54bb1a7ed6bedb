"""Studies over config keys, scheduled by Ray Tune."""
