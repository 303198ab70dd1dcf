"""From file to file: generating data, solving systems and predicting, a block at a time."""
