"""Renders a conversation through its chat template, in a form that the template takes."""
