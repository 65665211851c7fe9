"""Signal processing that several codecs share."""
