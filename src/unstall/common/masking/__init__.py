"""Mask secrets in the user's text before it is stored or shown. docs/reference.md has the rules.

Only what `allow_list` knows to be harmless is kept. Masking what is already masked changes nothing, and the time
taken is proportional to the length of the text. This runs inside the user's processes, on the standard library alone.
"""
