"""From a user's images to the tokens and pixels that an engine's vision tower takes."""

from trtstack.images.image_format import NO_TOWER, ImageFormat
from trtstack.images.pictures import Picture, open_pictures

__all__ = ["NO_TOWER", "ImageFormat", "Picture", "open_pictures"]
