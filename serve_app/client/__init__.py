"""Sends requests to engines, and resumes them when an engine is lost."""
