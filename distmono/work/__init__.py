"""Runners, teams, progress, timers, and the fingerprints by which work resumes."""
