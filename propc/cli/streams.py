"""Standard streams that survive a full device or a closed pipe, so that a command still writes its files."""

import io
from typing import TextIO


class PatientStream(io.TextIOBase):
    """Passes text on until a write fails. From then on it drops the text, and `failure` gives the cause."""

    def __init__(self, stream: TextIO | None) -> None:
        """`stream` is None if the process was started with it closed."""
        self._stream = stream
        self.failure: str | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A spec's words may not fit the terminal's encoding.

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding if self._stream else "utf-8"

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # This is how click tells text streams from binary ones.
            raise TypeError(f"write() takes text, not {type(text).__name__}")
        if self._stream is None:
            self.failure = "it is closed" if text else self.failure
        elif not self.failure:
            try:
                self._stream.write(text)
                self._stream.flush()
            except OSError as error:
                self.failure = error.strerror or str(error)
        return len(text)

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno() if self._stream else super().fileno()
