"""Plumbing: files, random streams, the process group, the device's description, errors."""
