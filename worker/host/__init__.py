"""What this host has and allows: readings, accounts, cgroups and cached models."""
