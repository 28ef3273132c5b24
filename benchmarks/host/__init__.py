"""The host's time for a decode step on the GPU path, with the device's work stubbed out."""
