"""Carry out a scheduler's actions over gloo."""
