"""Ways in for other programs. Each needs the extra of its name."""
