"""Sizes past which input is refused. `docs/formats.md` lists them for users."""

MAX_TEXT_BYTES = 256 << 20
MAX_MODEL_BYTES = 2048 << 20  # Protobuf cannot hold more.
MAX_CERTIFICATE_BYTES = 2048 << 20
MAX_NUMBER_DIGITS = 1200  # The exact decimal of any float64 is shorter.
MAX_TENSOR_SIZE = 1 << 22
MAX_TENSOR_AXES = 16
MAX_NESTING = 120
MAX_UNROLLED = 5_000_000
MAX_MATRIX_ENTRIES = 1 << 27
MAX_HEAD_LEVELS = 256
MAX_QUERY_TERMS = 5_000_000
MAX_FUSED_MEMBERS = 1000
