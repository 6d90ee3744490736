"""The model of a worker that was away when its job ended must not pass for the job's result."""

import shlex

import torch

from libworker._errors import LostError


class MissedEnd:
    """Makes model.state_dict() fail, until the script gives the model other values."""

    def __init__(self, model: torch.nn.Module, job: str) -> None:
        self._flag = "" if job == "default" else f" --job={shlex.quote(job)}"
        self._model = model
        self._versions: list[int] | None = None  # while the wrapper may still write them
        self._hook = model.register_state_dict_pre_hook(self._refuse)

    def settle(self) -> None:
        """The wrapper has left the model."""
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [parameter._version for parameter in self._model.parameters()]

    def _refuse(self, *_: object) -> None:
        if self._versions in (None, self._read_versions()):
            raise LostError(
                "the job ended while this worker was away, so the model does not hold its final "
                f"values; save them from another worker, or with psctl export{self._flag}"
            )
