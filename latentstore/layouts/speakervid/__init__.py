"""Talking heads with face-parse labels, captions and sync scores, as SpeakerVid keeps them."""
