"""This drives any module with a torch-shaped `GradScaler`, `autocast` or both."""
