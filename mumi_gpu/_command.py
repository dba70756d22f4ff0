"""Work with a durable model's file.

Exit codes: 0 if all went well, 1 if the file or the request was refused or does not verify, 2 for
a wrong command line, and 3 if some ids were not found while the others were forgotten.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from mumi_gpu import DurableModel
from mumi_gpu import __main__ as demo
from mumi_gpu import compile as compiling

REFUSED = 1
NOT_FOUND = 3


def _open(args: argparse.Namespace) -> DurableModel:
    return DurableModel.open(args.model, device=args.device, trusted=args.trust)


def _ids_in(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    return [line.strip() for line in lines if line.strip()]


def _forget(args: argparse.Namespace) -> int:
    ids = args.ids + ([] if args.file is None else _ids_in(args.file))
    if not ids:
        raise ValueError("There are no ids to forget. Give them as arguments, or with --file.")
    receipt = _open(args).unlearn(ids=ids, errors="ignore", request_id=args.request_id)
    print(receipt)
    for position in receipt.skipped:
        print(f"not found: {ids[position]!r}", file=sys.stderr)
    return NOT_FOUND if receipt.skipped else 0


def _receipts(args: argparse.Namespace) -> int:
    for receipt in _open(args).receipts():
        print(receipt.to_json())
    return 0


def _verify(args: argparse.Namespace) -> int:
    live = _open(args)
    live.verify()
    print(f"The file is sound, and its {len(live.receipts()):,} receipts form one chain.")
    return 0


def _demo(args: argparse.Namespace) -> int:
    demo.run(args)
    return 0


def _compile(args: argparse.Namespace) -> int:
    compiling.main()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mumi-gpu", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., int], purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.set_defaults(run=run)
        return command

    forget = add("forget", _forget, "remove the rows that have these ids")
    receipts = add("receipts", _receipts, "print each receipt as a line of json, oldest first")
    verify = add("verify", _verify, "check the file and its receipts, and fit an exact model again")
    for command in (forget, receipts, verify):
        command.add_argument("model", type=Path, help="the file from DurableModel.create")
        command.add_argument("--device", choices=["auto", "gpu", "cpu"], default="auto")
        command.add_argument(
            "--trust",
            action="append",
            default=[],
            metavar="NAME",
            help="a class or function in the pipeline that is not scikit-learn's; may be repeated",
        )
    forget.add_argument("ids", nargs="*")
    forget.add_argument("--file", type=Path, help="UTF-8 text with one id on each line")
    forget.add_argument("--request-id", help="makes it safe to run the same command again")
    demo.add_arguments(add("demo", _demo, "compare the methods on generated rows"))
    add("compile", _compile, "compile the kernels ahead")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (OSError, RuntimeError, ValueError) as error:
        print(f"mumi-gpu: {error}", file=sys.stderr)
        return REFUSED
