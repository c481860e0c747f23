"""Epochs as a framework runs them: it announces each, takes `len` steps, and never asks for one more."""

from loader.plans.planner import Position
from loader.state.cursor import Cursor, GetPlanner
from workers.common.arguments import whole_number
from workers.common.terminal import warn

_RELOAD = "In Lightning, set reload_dataloaders_every_n_epochs=1 and return the same Loader each time."


class Sampler:
    """Stands where frameworks look for a PyTorch sampler. Only `set_epoch` is for them."""

    def __init__(
        self, cursor: Cursor, get_planner: GetPlanner, rolls_over: bool, goes_by_length: bool
    ) -> None:
        self._cursor = cursor
        self._get_planner = get_planner
        self._rolls_over = rolls_over
        self._goes_by_length = goes_by_length
        self._is_in_use = False
        self._steps_told: int | None = None
        self._warned_of: set[str] = set()

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`, but under roll_over, steps that the framework left out are carried too."""
        epoch, cursor = whole_number("epoch", epoch), self._cursor
        if self._rolls_over and epoch and not (self._is_in_use or cursor.has_moved):
            self._assume_earlier_epochs(epoch)
        elif self._rolls_over and epoch == cursor.position.epoch + 1:
            self._carry_the_rest()
        else:
            cursor.set_epoch(epoch, self._get_planner)
        self._is_in_use = True
        if self._rolls_over or self._goes_by_length:
            self._check_length(epoch)

    def steps_in_epoch(self) -> int:
        position = self._cursor.position
        # A framework asks for the next epoch's length before it announces that epoch.
        if self._is_in_use and position.ended:
            position = self._get_planner().next_epoch(position)
        self._steps_told = self._steps_from(position)
        return self._steps_told

    def _steps_from(self, position: Position) -> int:
        planner = self._get_planner()
        return planner.steps_done(position) + planner.steps_left(position)

    def _assume_earlier_epochs(self, epoch: int) -> None:
        self._cursor.start_at(self._get_planner().start_of(epoch))
        self._warn_once(
            "no state",
            "This loader was told to begin at a later epoch, with no saved state to say which records were "
            "rolled over. It assumes that every earlier epoch ran to its end at this batch size; if not, "
            "some are missed or repeated. Keep one Loader for the whole run, and save its state_dict() "
            "with the checkpoint, as from a LightningDataModule's state_dict.",
        )

    def _carry_the_rest(self) -> None:
        planner, position = self._get_planner(), self._cursor.position
        self._cursor.start_at(planner.next_epoch(position))
        if left := planner.steps_left(position):
            self._warn_once(
                "length",
                f"Under roll_over epoch {position.epoch} was stopped with {left} of its steps left. Their "
                f"records open the next epoch. {_RELOAD}",
            )

    def _check_length(self, epoch: int) -> None:
        told, steps = self._steps_told, self._steps_from(self._cursor.position)
        if told not in (None, steps):
            cause = "Under roll_over" if self._rolls_over else "With batching"
            fate = "roll over to the next epoch" if self._rolls_over else "are lost"
            self._warn_once(
                "length",
                f"{cause} epoch {epoch} has {steps} steps, but len() last gave {told}. Steps left "
                f"out {fate}, and a short epoch may miss its validation. {_RELOAD}",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message, stacklevel=4)
