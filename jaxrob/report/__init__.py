"""Summaries and plots, from plain numbers."""
