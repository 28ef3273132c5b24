"""`python -m serve_app` is the `warmroute` command."""

from serve_app.cli import main

main()
