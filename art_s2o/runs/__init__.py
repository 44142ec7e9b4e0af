"""Whole jobs that live in a run folder."""
