"""What every other part of the command uses: errors, printing, memory checks and signals."""
