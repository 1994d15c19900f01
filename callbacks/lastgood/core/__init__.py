"""The public records and errors, and the options that all guards share.

Pickles name the modules of the public classes, so those do not move.
"""
