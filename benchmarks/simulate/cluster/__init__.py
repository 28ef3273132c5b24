"""The simulated cluster: its clock, hardware, workers, replicas, gateway and autoscaler."""
