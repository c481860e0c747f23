"""The rules of docs/epochs.md on plain lists, for all ranks at once."""

import copy
import itertools
from dataclasses import dataclass, field


@dataclass
class Place:
    epoch: int
    carry: list = field(default_factory=list)
    taken: int = 0
    on_last_batch: bool = False
    restored: bool = False
    finished: "Place | None" = None
    stream: list | None = None  # once a planner has rearranged it


class Model:
    def __init__(self, order_of, last_batch, batch_size, world_size):
        self.order_of, self.last_batch = order_of, last_batch
        self.batch_size, self.world_size = batch_size, world_size
        self.place = Place(0)
        self.before_peek = None

    def steps_left(self):
        """Each step to come, as (record, counts, is carried) for all ranks."""
        place, size = self.place, self.batch_size * self.world_size
        if place.on_last_batch:
            return []
        rest = self.unread()
        if self.last_batch == "pad":
            filler = itertools.islice(itertools.cycle(self.order_of(place.epoch)), -len(rest) % size)
            rest += [(record, False, False) for record in filler]
        return [rest[start : start + size] for start in range(0, len(rest) - size + 1, size)]

    def unread(self):
        stream = [(record, True, True) for record in self.place.carry]
        stream += [(record, True, False) for record in self.order_of(self.place.epoch)]
        return (self.place.stream or stream)[self.place.taken :]

    def bring_forward(self, records):
        """Each must be unread, and carried ones must still come first."""
        rest, carried = self.unread(), [is_carried for _, _, is_carried in self.unread()]
        chosen = [rest.pop(rest.index((record, True, carried[i]))) for i, record in enumerate(records)]
        self.place.stream = [None] * self.place.taken + chosen + rest

    def after_epoch(self):
        carry = [row[0] for row in self.unread()] if self.last_batch == "roll_over" else []
        return Place(self.place.epoch + 1, carry)

    def loop(self, limit=None, first=()):
        """The (epoch, step) pairs of a loop that is left after `limit` batches, and opens with `first`."""
        self.place, self.before_peek = self.before_peek or self.place, None
        before = copy.deepcopy(self.place)
        if not self.place.restored:
            self.reset()
        self.place.restored, self.place.finished = False, None
        self.bring_forward(first)
        steps, epoch = self.steps_left(), self.place.epoch
        self.place.taken += sum(map(len, steps[:limit]))
        if limit is None or limit > len(steps):
            self.place = self.after_epoch()
        else:
            self.place.on_last_batch = limit == len(steps)
            self.before_peek = before if limit == 1 else None
        return [(epoch, step) for step in steps[:limit]]

    def reset(self):
        if self.place.taken == 0:
            self.place = Place(self.place.epoch, self.place.carry)
        else:
            self.place = Place(self.place.epoch + 1) if self.steps_left() else self.after_epoch()
        self.before_peek = None

    def hard_reset(self):
        self.reset()
        self.place.carry = []

    def set_epoch(self, epoch):
        if self.before_peek and not (self.place.on_last_batch and epoch == self.place.epoch + 1):
            self.place = self.before_peek
        place, self.before_peek = self.place, None
        if place.finished and place.finished.epoch == epoch:
            self.place = place.finished
        elif epoch == place.epoch:
            self.place = place if place.restored else Place(epoch, place.carry)
        elif epoch == place.epoch + 1 and not self.steps_left():
            self.place = self.after_epoch()
        else:
            self.place = Place(epoch)

    def save(self):
        return copy.deepcopy(self.place.finished or self.place)

    def load(self, saved):
        self.place, self.before_peek = copy.deepcopy(saved), None
        self.place.restored = True
        if saved.on_last_batch:
            finished, self.place = self.place, self.after_epoch()
            self.place.finished = finished
