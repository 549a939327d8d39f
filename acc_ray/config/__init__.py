"""`acc-config.yaml`, `ACC_*` variables and role files."""
