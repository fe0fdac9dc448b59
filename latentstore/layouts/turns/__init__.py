"""End-of-turn detection: short recordings with a label each, of which training reads the last seconds."""
