"""What touches Triton: the models that it runs, and the launcher of its binary."""
