"""The test vectors of an export, with which an encoder in another language can prove itself."""
