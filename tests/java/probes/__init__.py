"""These are small scripted runs for what the protocol does not cover: guards, optimizers."""
