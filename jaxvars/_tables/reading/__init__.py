"""Files as people save them, read into tables and arrays. Nothing here knows of models."""
