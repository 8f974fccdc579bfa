"""What version 0.1 promised. The data here was taken from that release: add to it, and change nothing."""
