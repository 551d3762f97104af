"""nn.Modules and estimators. Stored configs name the networks by class path, so those paths must not change."""
