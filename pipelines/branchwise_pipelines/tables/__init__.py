"""Files of any format, wherever they are, as numbered rows. Nothing here needs Ray."""
