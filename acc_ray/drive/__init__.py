"""Genomes and packs: what is learned or made in one place, and used in another."""
