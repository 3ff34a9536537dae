"""Workloads: profile files and built-in models."""
