"""What every layer needs: errors, files, the terminal, the machine, the settings check."""
