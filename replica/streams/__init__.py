"""How a replica's outputs reach the gateways: buffered by request, and sent in paced rounds."""
