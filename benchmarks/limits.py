"""Prints figures that have a limit, and remembers whether any broke it."""

import sys


class Limits:
    def __init__(self):
        self.all_kept = True

    def check(self, text, kept):
        print(f"  {'ok    ' if kept else 'FAILED'} {text}", flush=True)
        self.all_kept &= bool(kept)

    def exit(self):
        sys.exit(0 if self.all_kept else 1)
