"""What `bitlean bench` measures: this machine's limits, and jobs beside plain PyTorch."""
