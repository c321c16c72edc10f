"""The ranks of what convolutions take: a batch, channels, and one to three spatial axes."""

from __future__ import annotations

SEQUENCE = 3
PICTURE = 4
VOLUME = 5
IMAGES = (SEQUENCE, PICTURE, VOLUME)
