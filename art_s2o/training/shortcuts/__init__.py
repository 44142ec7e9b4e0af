"""Quicker ways to train. Each proves itself, or steps aside and says why."""
