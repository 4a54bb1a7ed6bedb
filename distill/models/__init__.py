"""Importing a model's module registers it."""

from distill.models import bsdrd, fast, memory, mst, rd
from distill.models.base import Model
from distill.models.registry import get_model_class, register

__all__ = ["Model", "bsdrd", "fast", "get_model_class", "memory", "mst", "rd", "register"]
