"""The scheduling policies: who goes next, and who is preempted."""
