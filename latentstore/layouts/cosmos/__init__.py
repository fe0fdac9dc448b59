"""Cosmos-Transfer: video with control inputs, from one camera or several."""
