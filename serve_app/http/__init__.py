"""The Starlette app, and what guards it: keys, limits, admission and errors."""
