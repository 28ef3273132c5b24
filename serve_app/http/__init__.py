"""The Starlette app, and what guards it: the API key, limits, admission and errors."""
