"""What every layer needs: errors, findings, settings and files."""
