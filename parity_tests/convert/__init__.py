"""`amp-parity convert` turns a `torch.save` file into a checkpoint."""
