"""The models that both languages train. java/workloads mirrors this, file for file."""
