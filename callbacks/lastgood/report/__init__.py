"""Incidents as text. No framework."""
