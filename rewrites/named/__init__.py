"""Rules that recognise and decompose named operators."""
