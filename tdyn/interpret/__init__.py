"""Saying what was learned: views of the text, and the labels, roles, changes and mechanisms that rest on them."""
