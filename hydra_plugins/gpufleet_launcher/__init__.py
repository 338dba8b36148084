"""The Hydra launcher `hydra/launcher=gpufleet`. Hydra looks for plugins only in `hydra_plugins`."""
