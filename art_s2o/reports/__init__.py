"""Runs beside each other and beside published entries."""
