"""What runs inside a child process. Adapters own the tensors; they hold no AMP logic."""
