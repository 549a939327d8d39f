"""Role packs, in ACC's `.accpkg` format."""
