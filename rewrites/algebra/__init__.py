"""Rules of arithmetic and linear algebra."""
