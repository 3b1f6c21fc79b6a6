"""Check a whole dataset, and list what is damaged.

This checks the list of shards, specs, tables, references and checksums, and that each value
decodes. It goes on past damage and changes nothing. The status is 1 unless all is sound.

example:
  granular verify data/train
  granular verify data/train --copy-to data/train-sound
"""

import argparse
import dataclasses
import json

import granular
from granular import tools
from granular.datasets import Damage, Report
from granular_cli import terminal
from granular_cli.terminal import count, say, without_secrets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or URL")
    parser.add_argument(
        "--copy-to", metavar="DST", help="copy the sound datapoints to this new dataset"
    )
    parser.add_argument(
        "--no-decode", action="store_true", help="do not decode values: faster, and needs no codec"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    """Print the report, and fail unless it is clean."""
    decoders = None if args.no_decode else granular.decoders
    with terminal.progress("Verifying", "B") as progress:
        report = tools.verify(
            args.dataset, copy_to=args.copy_to, decoders=decoders, progress=progress
        )
    if args.json:
        fields = {"ok": report.ok, **dataclasses.asdict(report)}
        say(json.dumps(fields, default=lambda span: {"start": span.start, "stop": span.stop}))
    else:
        _print(report, args)
    if report.unfinished and not report.damage:
        raise ValueError(report.unfinished)
    if report.damage:
        faults = count(len(report.damage) + report.unlisted, "fault")
        remedy = "Restore the files from a copy"
        if args.copy_to is None:
            remedy += ", or keep what is sound with --copy-to"
        raise ValueError(
            f"{without_secrets(args.dataset)} is damaged: {faults}, in {report.damaged:,} of its "
            f"{count(report.length, 'known datapoint')}. {remedy}."
        )
    for key, reason in report.undecoded.items():
        raise ValueError(
            f"No damage was found, but the key {key!r} could not be decoded, which --no-decode "
            f"allows. {reason}"
        )


def _print(report: Report, args: argparse.Namespace) -> None:
    for damage in report.damage:
        say(_line(damage))
    if report.unlisted:
        say(f"... and {count(report.unlisted, 'more fault')}.")
    for key, reason in report.undecoded.items():
        say(f"The key {key!r} was not decoded. {reason}")
    if report.unfinished and report.damage:  # Otherwise it is the error.
        say(report.unfinished)
    for note in report.notes:
        say(note)
    if report.copied is not None:
        say(f"Copied {count(report.copied, 'sound datapoint')} to {without_secrets(args.copy_to)}.")
    elif args.copy_to is not None:
        say("Nothing was copied, as no spec is left.")
    if report.ok:
        undecoded = " Values were not decoded." if args.no_decode else ""
        say(f"Checked {count(report.length, 'datapoint')}: all sound.{undecoded}")


def _line(damage: Damage) -> str:
    indices, places = damage.indices, []
    if indices:
        one = len(indices) == 1
        places.append(f"index {indices[0]}" if one else f"indices {indices[0]} to {indices[-1]}")
    if damage.key is not None:
        places.append(f"key {damage.key!r}")
    if damage.shard is not None:
        places.append(f"shard {damage.shard:06}")
    reason = damage.reason if damage.file in damage.reason else f"{damage.file}: {damage.reason}"
    return f"{', '.join(places)}: {reason}" if places else reason
