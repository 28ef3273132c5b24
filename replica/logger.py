"""The logger of engines and gateways."""

import logging

# Ray Serve sends the logger of this name to each replica's log file. Without Ray it is a plain one.
logger = logging.getLogger("ray.serve")
