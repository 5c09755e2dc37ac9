"""Pictures in messages: reading them, and the tokens that stand for them."""

from skyrl_gym.pictures.parts import fill_pictures, has_pictures, inline_pictures, is_picture, split_pictures
from skyrl_gym.pictures.picture import Picture, read_picture, stable_text
from skyrl_gym.pictures.tokens import (
    FIRST_PICTURE_ID,
    PictureFormat,
    PictureToken,
    model_ids,
    picture_spans,
    with_pictures,
)

__all__ = [
    "FIRST_PICTURE_ID",
    "Picture",
    "PictureFormat",
    "PictureToken",
    "fill_pictures",
    "has_pictures",
    "inline_pictures",
    "is_picture",
    "model_ids",
    "picture_spans",
    "read_picture",
    "split_pictures",
    "stable_text",
    "with_pictures",
]
