"""PyTorch checkpoints: opened without running their code, and traced up to the head's last convolutions."""
