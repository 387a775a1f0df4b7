"""What is measured: the cases, their targets and their inputs."""
