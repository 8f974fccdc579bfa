"""What every other package needs: argument checks, devices and text files."""
