"""Comparing controllers under a load, and the verdict on them."""
