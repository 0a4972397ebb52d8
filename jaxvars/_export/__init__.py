"""Exports: a folder of `export.json`, `functions/`, `assets/` and a checkpoint, `weights/`."""

VERSION = 2
MANIFEST, FUNCTIONS, ASSETS, WEIGHTS = "export.json", "functions", "assets", "weights"
