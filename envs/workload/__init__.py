"""Workloads: requests, their arrivals, and the search for capacity."""
