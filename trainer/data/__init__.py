"""Sources, images, captions and text rows: checked, frozen, and put in order."""
