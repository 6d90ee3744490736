"""Faults dealt to real processes, on request."""
