"""What answers `predict`: the interface, and the mixture and the reduced bases behind it."""
