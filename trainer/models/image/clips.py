"""How a clip goes through a video VAE: a few frames at a time, so that the work follows their area."""

FRAMES_IN_A_LATENT = 4  # the first frame has one to itself
MOST_PIXELS_ENCODED = 1024 * 1024  # of a frame, in one piece. Tiles change the latents, so the card has no say in this.
ENCODING_TILE, DECODING_TILE = 768, 256
DECODING_BYTES_PER_PIXEL = 24_000
BYTES_OF_A_PIXEL = 3 * 4


def latent_frames(frames: int) -> int:
    return (frames - 1) // FRAMES_IN_A_LATENT + 1


def encoding_tile(area: int) -> int | None:
    return ENCODING_TILE if area > MOST_PIXELS_ENCODED else None


def decoding_tile(area: int, latents: int, free_bytes: float) -> int | None:
    """Larger tiles leave fewer seams. The decoded frames are held twice while they are joined."""
    spare = free_bytes - 2 * area * latents * FRAMES_IN_A_LATENT * BYTES_OF_A_PIXEL
    most_pixels, large = spare / DECODING_BYTES_PER_PIXEL, 2 * DECODING_TILE
    if area <= most_pixels:
        return None
    return large if large**2 <= most_pixels else DECODING_TILE
