"""The commands, the terminal, and the Hydra entry point."""
