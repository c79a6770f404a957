"""`ResumableLoader`: a `DataLoader` whose whole state is a position in a stream of samples."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from dcheckpoint.data.order import Order
from dcheckpoint.data.seeding import call_seeded
from dcheckpoint.data.steps import Steps
from dcheckpoint.errors import CheckpointError, MismatchError
from dcheckpoint.manager.workers import worker_init
from dcheckpoint.ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class ResumableLoader:
    """Load batches of a map-style dataset, epoch after epoch, from a position that is saved with the state.

        loader = dc.ResumableLoader(dataset, batch_size=8, num_workers=4)
        state = {"model": model, "optimizer": optimizer, "data": loader}
        done = manager.restore(state) or 0
        for step, batch in zip(range(done + 1, steps + 1), loader):
            ...

    The epochs' orders depend only on `seed`, which all ranks share, and form one stream. Each step takes the next
    `batch_size` samples for each rank of the data-parallel `group` (by default all ranks), so a resume on any number
    of ranks or batch size repeats and skips nothing. With the same of both it is bit-identical, along with what the
    dataset and `collate_fn` draw from the global streams of torch, NumPy and Python.

    The stream ends after `epochs`, or never. `shuffle=False` keeps the dataset's order. Other `options` are those of
    `DataLoader`. The workers survive the signals that preempt a job.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = None,
        group: "ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        _check_options(options)
        Ranks(group)  # refuses a bad group now. Iterating asks again, since the default group may start later
        self.dataset, self.batch_size = dataset, _integer("batch_size", batch_size, least=1)
        self._order = Order(_length_of(dataset), _integer("seed", seed), bool(shuffle))
        self._end = None if epochs is None else _integer("epochs", epochs, least=0) * self._order.length
        self._group, self._drop_last = group, bool(options.pop("drop_last", False))
        self._position = 0
        self._reading: Steps | None = None
        """The steps of the iterator that last moved the position. Any other has read ahead from the wrong place."""
        self._sampler = _BatchSampler()
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._sampler,
            worker_init_fn=partial(_start_worker, options.pop("worker_init_fn", None)),
            generator=torch.Generator(),  # or starting the loader draws from the trainer's stream
            **options,
        )

    @property
    def epoch(self) -> int:
        """How many whole epochs have been handed out, which is the next sample's epoch, counted from 0."""
        return self._position // self._order.length

    def __iter__(self) -> Iterator[Any]:
        """Go on from the position, which each batch moves as it is handed out. A load redirects live iterators."""
        while True:
            steps = self._reading = self._steps_from_here()
            for (_, stop), batch in zip(steps.spans(), self._read(steps), strict=True):
                self._position = stop
                yield batch
                if self._reading is not steps:
                    break
            else:
                return

    def state_dict(self) -> dict[str, Any]:
        """Give the position, with what defines the stream. It is the same on all ranks."""
        order = self._order
        return {"position": self._position, "length": order.length, "seed": order.seed, "shuffle": order.shuffle}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position. The saved `seed` and `shuffle` come with it, since it means nothing without."""
        if state["length"] != self._order.length:
            raise MismatchError(
                f"the loader's position was saved for a dataset of {state['length']:,} samples, and this one has "
                f"{self._order.length:,}. Use the same dataset, or start the new one from its beginning by naming "
                "the loader's key in ignore="
            )
        self._order = Order(self._order.length, state["seed"], state["shuffle"])
        self._position, self._reading = state["position"], None

    def _steps_from_here(self) -> Steps:
        if len(self.dataset) != self._order.length:
            raise CheckpointError(
                f"the dataset had {self._order.length:,} samples when its loader was made, and now has "
                f"{len(self.dataset):,}. Make a new ResumableLoader for it"
            )
        ranks = Ranks(self._group)
        return Steps(
            order=self._order,
            start=self._position,
            end=self._end,
            batch_size=self.batch_size,
            drop_last=self._drop_last,
            rank=ranks.rank,
            ranks=ranks.size,
        )

    def _read(self, steps: Steps) -> Iterator[Any]:
        """Start reading the batches of `steps`, each under its own seed."""
        if self._loader.num_workers:
            self._sampler.batches = steps.batches()
            return iter(self._loader)
        return (call_seeded(indices.seed, self._fetch, indices[:]) for indices in steps.batches())

    def _fetch(self, indices: list[int]) -> Any:
        """Read one batch in this process."""
        if self._loader.pin_memory:
            self._sampler.batches = iter([indices])
            return next(iter(self._loader))
        # Going round the DataLoader's iterator saves about as much time as the seeding takes.
        read_all = getattr(self.dataset, "__getitems__", None)
        return self._loader.collate_fn(read_all(indices) if read_all else [self.dataset[index] for index in indices])


class _BatchSampler:
    """Lets one `DataLoader`, and so its persistent workers, start from any position."""

    batches: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


def _start_worker(users_init: Callable[[int], object] | None, worker_id: int) -> None:
    worker_init(worker_id)
    if users_init is not None and users_init is not worker_init:
        users_init(worker_id)


def _length_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise CheckpointError(
            f"ResumableLoader needs a map-style dataset, with __len__ and __getitem__, not a {type(dataset).__name__}. "
            "For an iterable dataset, put a loader that has state_dict and load_state_dict in a PerRank"
        )
    if not len(dataset):
        raise CheckpointError("the dataset of a ResumableLoader is empty")
    return len(dataset)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise CheckpointError(f"{name} must be an integer{bound}, not {value!r}")
    return operator.index(value)


def _check_options(options: dict[str, Any]) -> None:
    """Refuse the `DataLoader` options that would decide the order, and drop those that are merely None."""
    for name in ("sampler", "batch_sampler", "generator"):
        if options.pop(name, None) is not None:
            raise CheckpointError(
                f"ResumableLoader takes no {name}: it orders the samples by shuffle= and seed=, and shares them "
                "between the ranks of group="
            )
    if not options.get("in_order", True):
        raise CheckpointError("ResumableLoader cannot take in_order=False: its position needs the batches in order")
