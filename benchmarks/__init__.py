"""Measurements behind docs/benchmarks.md. Run one at a time, on an idle machine: python -m benchmarks.NAME"""
