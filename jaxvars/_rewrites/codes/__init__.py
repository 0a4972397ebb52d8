"""Arrays that are stored in fewer bits: their schemes, their layout, and their lazy value."""
