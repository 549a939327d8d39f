"""What a collective remembers and learns. All of it is a view of the journal."""
