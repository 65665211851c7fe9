"""The watermark in an autoencoder's latents."""
