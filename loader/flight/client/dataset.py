"""What an outside trainer knows of the data of a loader that a service holds."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from loader.flight.client.address import ServiceAddress
from workers.common.errors import ConfigError, NoLengthError


@dataclass(frozen=True, eq=False, repr=False)
class ServedDataset:
    """It has a length and `classes`. The records stay with the service.

    overrides: the options that the service is sent. held: its answer to the action "loader".
    state: any of the loader's, once its window and lanes are fixed.
    """

    address: ServiceAddress
    loader: str
    overrides: dict[str, Any]
    held: dict[str, Any]
    state: dict[str, Any] | None = field(default=None)

    def __repr__(self) -> str:
        return f"<Dataset of {self.loader!r} at {self.address}>"

    def __len__(self) -> int:
        if self.held["records"] is None:
            raise NoLengthError("A stream has no length. Loop over it, or give its loader steps_per_epoch=.")
        return int(self.held["records"])

    def __getitem__(self, index: object) -> NoReturn:
        raise ConfigError(
            "Outside the cluster, a service gives only batches. See one with loader.batch_at(0)."
        )

    @property
    def classes(self) -> list[str]:
        return list(self.held["classes"])
