"""What the commands' options have in common."""

import argparse

MOST_RANKS = 1 << 20  # torch keeps lists of them
_LARGEST = 2**31 - 1


def add_gpu_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", default="a100", metavar="NAME", help="the kind of GPU (default: a100, with 80 GB)")


def add_assume_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume", action="append", default=[], metavar="FILE:LINE=VALUE",
        help="settle a branch (true or false), number or size that depends on unknown data; may be repeated",
    )  # fmt: skip


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or len(text) > len(str(_LARGEST)) or not least <= int(text) <= _LARGEST:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} to 2**31 - 1, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    return whole(text, 1)
