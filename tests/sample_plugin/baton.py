"""A toy library: one thread at a time may hold a baton."""

import threading


class Baton:
    def __init__(self, name):
        self.name, self.holder, self.changed = name, None, threading.Condition()

    def take(self):
        with self.changed:
            self.changed.wait_for(lambda: self.holder is None)
            self.holder = threading.get_ident()

    def give_back(self):
        with self.changed:
            if self.holder == threading.get_ident():
                self.holder = None
                self.changed.notify()
