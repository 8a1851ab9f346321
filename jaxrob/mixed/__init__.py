"""Robust linear mixed models."""
