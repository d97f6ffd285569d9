"""Video clips with captions, among which there may be stills."""
