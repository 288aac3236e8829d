"""The dataset, run and export folders: their records, versions and checksums."""
