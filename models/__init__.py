"""One file for each architecture, named after the `model_type` in config.json."""
