"""The ``pqr-cvx`` command."""

import argparse
import importlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import joblib

import pqr_cvx as pq
from pqr_cvx.experiments.study import Study

OPTIONS = ("reps", "seed", "jobs", "checkpoint", "scheduler")
RESAMPLING = ("reps", "seed", "jobs", "scheduler")
# Each study's module name, what it does, and the options that it can use.
STUDIES = {
    "wages": ("The union premium of L'Hour, Paul-Delvaux and Saleille (2015)", RESAMPLING),
    "koenker": ("The Monte Carlo tables and shrinkage figure of Koenker (2004)", OPTIONS),
    "penalties": ("Which penalty wins under each law of the effects", OPTIONS),
    "canay": ("The bias and MSE of Canay's (2011) two-step estimator", OPTIONS),
    "moments": ("Quantiles via moments, and which estimator suits a short panel", OPTIONS),
    "grouped": ("The grouped-effects simulation of Gu and Volgushev (2019)", OPTIONS),
    "interactive": ("Interactive effects against two-way effects", OPTIONS),
    "estimators": ("The union premium by quantile under six estimators", RESAMPLING),
    "coverage": ("How often the confidence intervals cover the truth", (*OPTIONS, "sections")),
    "speed": ("Timings of the solvers and estimators", ("sections",)),
}
HEADLINE = ("wages", "koenker")
CONNECT_SECONDS = 10


def _whole(valid: Callable[[int], bool], wanted: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.removeprefix("-").isdecimal() and valid(int(text))):
            raise argparse.ArgumentTypeError(f"expected a whole number, {wanted}, not {text!r}")
        return int(text)

    return parse


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    top = argparse.ArgumentParser(prog="pqr-cvx", description=pq.__doc__)
    top.add_argument("--version", action="version", version=pq.__version__)
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser("compile", help="compile the solver now, so that no fit has to pause")
    parser = commands.add_parser(
        "reproduce", help="run studies, and write their tables, figures and reports"
    )
    add, workers = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("names", nargs="*", metavar="NAME", help=f"studies (default: {' '.join(HEADLINE)})")
    add("--list", action="store_true", help="name the studies, and run none")
    add("--quick", action="store_true", help="thinner grids and fewer draws")
    add("--out", type=Path, metavar="DIR", help="write into DIR/NAME (default: results)")
    reps, seed = _whole(lambda n: n >= 2, "2 or more"), _whole(lambda n: n >= 0, "0 or more")
    add("--reps", type=reps, metavar="N", help="replications, or bootstrap draws")
    add("--seed", type=seed, metavar="N", help="the random seed (default: 0)")
    add("--checkpoint", type=Path, metavar="DIR", help="save finished batches, and resume")
    add("--sections", metavar="A,B", help="only these sections of the coverage or speed study")
    jobs = _whole(lambda n: n >= 1 or n == -1, "1 or more, or -1 for every core")
    workers("--jobs", type=jobs, metavar="N", help="workers (default: one for each core)")
    workers("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")

    args = top.parse_args(argv)
    if args.command == "compile":
        return args
    given = [option for option in (*OPTIONS, "sections") if getattr(args, option) is not None]
    if args.list and (args.names or given or args.quick or args.out):
        parser.error("--list runs nothing, so it takes no study and no other option")
    args.names = list(dict.fromkeys(args.names or HEADLINE))
    for name in args.names:
        if name not in STUDIES:
            parser.error(f"there is no study {name!r}. Choose from {', '.join(STUDIES)}")
    for option in given:
        users = [name for name, (_, options) in STUDIES.items() if option in options]
        if not set(users) & set(args.names):
            chosen = " or ".join(args.names)
            parser.error(f"--{option} does nothing for {chosen}. It is for {', '.join(users)}")
    return args


@contextmanager
def _backend(scheduler: str | None) -> Iterator[None]:
    if scheduler is None:
        yield
        return
    try:
        from dask.distributed import Client

        client = Client(scheduler, timeout=CONNECT_SECONDS)
    except ImportError:
        raise pq.PqrError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    except ValueError as error:
        raise pq.PqrError(f"{scheduler!r} is not a scheduler's address: {error}") from None
    with client, joblib.parallel_config(backend="dask"):
        yield


def _reproduce(name: str, args: argparse.Namespace) -> None:
    folder, start = (args.out or Path("results")) / name, time.perf_counter()
    folder.mkdir(parents=True, exist_ok=True)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    print(f"{name}: {STUDIES[name][0]}", flush=True)
    checkpoint = args.checkpoint / name if args.checkpoint else None
    study = Study(
        folder,
        quick=args.quick,
        reps=args.reps,
        seed=args.seed or 0,
        n_jobs=args.jobs or -1,
        checkpoint=checkpoint,
    )
    if args.sections is not None:
        study = replace(study, sections=tuple(args.sections.split(",")))
    package = "benchmark" if name == "speed" else name
    importlib.import_module(f"pqr_cvx.experiments.{package}").run(study)
    written = sorted(p.name for p in folder.iterdir() if p.stat().st_mtime_ns != before.get(p))
    seconds = time.perf_counter() - start
    print(f"  wrote to {folder} in {seconds:.1f} s: {', '.join(written)}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parse(argv)
    try:
        if args.command == "compile":
            pq.compile_solver()
            print("The solver is compiled.")
        elif args.list:
            print("\n".join(f"{name:<12}{about}" for name, (about, _) in STUDIES.items()))
        else:
            with _backend(args.scheduler):
                for name in args.names:
                    _reproduce(name, args)
    except (pq.PqrError, OSError) as error:
        print("pqr-cvx: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("pqr-cvx: interrupted", file=sys.stderr)
        return 130
    return 0
