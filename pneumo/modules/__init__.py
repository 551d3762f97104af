"""The LightningModules, with their losses and optimizers."""
