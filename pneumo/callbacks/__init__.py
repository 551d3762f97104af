"""Lightning callbacks that depend on no particular LightningModule."""
