"""Grammars for arguments that are not written as a JSON object."""
