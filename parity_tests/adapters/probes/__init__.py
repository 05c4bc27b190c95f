"""Small scripted runs for what the protocol does not cover: memory, guards, optimizers."""
