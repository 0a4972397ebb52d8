"""What every stored format shares: locks, checksums, and replacing files and folders whole."""
