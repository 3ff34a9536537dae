"""Predictions: closed forms and an event simulator."""
