"""`loop` and `check_loop` run a training loop several times, and hold it to the laws."""
