"""The `Image` codec: decoding, cropping, resizing and flipping."""
