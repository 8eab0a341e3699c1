"""Small tools that know nothing of the loop or of library versions."""
