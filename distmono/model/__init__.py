"""A trained model: its folder, manifest and migrations, and the functions that fit it."""
