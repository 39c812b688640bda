"""What a DiLoCo replica knows of its group, and what a round did."""

from dataclasses import dataclass, field

NOT_ENDING = -1


@dataclass
class Ledger:
    """It is saved, and a healed replica takes it over. It travels as a tensor, so all fields are integers."""

    lineage: int  # identifies the global weights: equal counts of rounds do not prove equal histories
    rounds: int = 0  # that have landed
    step: int = 0  # the group's, when the last one landed
    ending: int = NOT_ENDING  # or the index, in STOP_STATUSES, of how the group ends
    closed: int = 0  # fragments that have had their last round

    @property
    def is_ending(self) -> bool:
        return self.ending != NOT_ENDING


@dataclass
class Landing:
    """The outcome of a round."""

    ledger: Ledger
    fragment: int | None = None  # whose local weights have changed
    healed: bool = False  # this replica was behind and took another's state, so all fragments have changed
    replicas: list[int] = field(default_factory=list)  # that took part
    problem: str = ""  # why the round failed, if it did
