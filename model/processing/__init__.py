"""Image decoding, preprocessing, postprocessing and drawing. No module here imports torch."""
