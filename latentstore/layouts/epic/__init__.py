"""Camera control on CogVideoX latents, as EPiC keeps RealEstate10K."""
