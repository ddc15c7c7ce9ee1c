"""Check exported models against the real DeePMD-kit and LAMMPS.

    python benchmarks/deepmd_export.py ENSEMBLE SYSTEM --dp PATH_TO_DP --lmp PATH_TO_LMP

ENSEMBLE is a folder from `trainkeel train --seeds`, in float64. SYSTEM is a periodic DeePMD-kit
system, whose first frames are used. `dp` needs both back ends, and its Python beside it.
The exit status is 1 if any difference is over its limit.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import ase.io
import numpy as np
from bench.process import program, run

import trainkeel
from trainkeel.atoms.readers import read_atoms
from trainkeel.commands.exporting import export
from trainkeel.registry.ensembles import members_of

PEER = Path(__file__).resolve().parent / "peers" / "deepmd_eval.py"
OUTPUTS = ("energy", "forces", "virial")
LAMMPS = """
units metal
atom_style atomic
read_data start.data
pair_style deepmd {models} out_freq 25 out_file lammps_devi.out
pair_coeff * * {elements}
velocity all create 330 1
fix 1 all nvt temp 330 330 0.1
timestep 0.0005
variable energy equal pe
fix 2 all print 1 "$(step) $(v_energy:%.12f)" file energies.txt screen no
dump 1 all custom 25 md.dump id type x y z
dump_modify 1 format float %.14g
run 100
"""
#: What was compared, the largest difference, and its limit.
Row = tuple[str, float, float]


class Check:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.members = members_of(str(args.ensemble.resolve()))
        self.graphs = [f"{n}.pb" for n in range(len(self.members))]
        self.model = trainkeel.load(self.members[0])
        read = read_atoms(args.system, type_names=self.model.elements)
        self.frames, self.atoms = zip(*islice(read, args.frames), strict=True)
        self.ours = self.model.predict(self.frames)

    def call(self, *command: object) -> None:
        run(list(map(str, command)), self.folder, threads=1)

    def trainkeel(self, *arguments: object) -> None:
        self.call(sys.executable, "-m", "trainkeel", *arguments)

    def exported(self) -> Iterator[Row]:
        for n, member in enumerate(self.members):
            export(member, "deepmd", self.folder / f"{n}.dp")
            self.call(self.args.dp, "convert-backend", f"{n}.dp", f"{n}.pb")
        yield from self.evaluated({"0.pb": 1e-8})

    def compressed(self) -> Iterator[Row]:
        """With PyTorch, as 3.2.0 cannot compress any graph that its converter wrote."""
        self.call(self.args.dp, "convert-backend", "0.dp", "0.pth")
        self.call(self.args.dp, "--pt", "compress", "-i", "0.pth", "-o", "compressed.pth")
        yield from self.evaluated({"0.pth": 1e-8, "compressed.pth": 1e-6})
        yield from self.simulated(["compressed.pth"], 1e-6)

    def evaluated(self, limits: dict[str, float]) -> Iterator[Row]:
        positions, cells = zip(*((f.positions, f.cell) for f in self.frames), strict=True)
        symbols = self.frames[0].symbols
        np.savez(self.folder / "frames.npz", symbols=symbols, positions=positions, cells=cells)
        self.call(Path(self.args.dp).with_name("python"), PEER, "frames.npz", *limits)
        for file, limit in limits.items():
            theirs = np.load(self.folder / f"{file}.npz")
            for name in OUTPUTS:
                yield f"{file}: {name}", gap(theirs[name], [p[name] for p in self.ours]), limit
        back = trainkeel.load(self.folder / (file := next(iter(limits)))).state_dict()
        gaps = [gap(back[name], value) for name, value in self.model.state_dict().items()]
        yield f"{file}: weights, as we read them back", max(gaps), 0

    def simulated(self, models: list[str], limit: float) -> Iterator[Row]:
        elements = self.model.elements
        start = self.folder / "start.data"
        ase.io.write(start, self.atoms[0], "lammps-data", specorder=elements, masses=True)
        script = LAMMPS.format(models=" ".join(models), elements=" ".join(elements))
        (self.folder / "in.lammps").write_text(script)
        self.call(self.args.lmp, "-in", "in.lammps")
        steps, energies = np.loadtxt(self.folder / "energies.txt").T
        name = f"LAMMPS with {models[0]}"
        yield f"{name}: steps short of 100", 100 - steps[np.isfinite(energies)].max(), 0
        yield f"{name}: first energy", gap(energies[0], self.ours[0]["energy"]), limit

    def lammps(self) -> Iterator[Row]:
        yield from self.simulated(self.graphs, 1e-8)
        types = ",".join(self.model.elements)
        self.trainkeel("deviation", *self.members, "--data", "md.dump", "--types", types)
        yield "deviation against LAMMPS's, relative", self.tables_differ("lammps_devi.out"), 1e-5

    def deviation(self) -> Iterator[Row]:
        (arrays := self.folder / "system" / "set.000").mkdir(parents=True)
        types = [self.model.elements.index(name) for name in self.frames[0].symbols]
        np.savetxt(arrays.parent / "type.raw", types, fmt="%d")
        (arrays.parent / "type_map.raw").write_text("\n".join(self.model.elements))
        np.save(arrays / "coord.npy", [frame.positions.ravel() for frame in self.frames])
        np.save(arrays / "box.npy", [frame.cell.ravel() for frame in self.frames])
        self.call(self.args.dp, "model-devi", "-m", *self.graphs, "-s", "system", "-o", "dp.out")
        self.trainkeel("deviation", self.args.ensemble.resolve(), "--data", "system")
        yield "deviation against dp model-devi, relative", self.tables_differ("dp.out"), 1e-5

    def tables_differ(self, name: str) -> float:
        """Each column against its largest value. LAMMPS writes no energy column."""
        theirs, ours = (np.loadtxt(self.folder / n, ndmin=2) for n in (name, "model_devi.out"))
        return float((abs(ours[:, : theirs.shape[1]] - theirs) / theirs.max(axis=0)).max())


def gap(a: object, b: object) -> float:
    return float(np.abs(np.ravel(a) - np.ravel(b)).max())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ensemble", type=Path)
    parser.add_argument("system")
    parser.add_argument("--dp", type=program, required=True)
    parser.add_argument("--lmp", type=program, required=True)
    parser.add_argument("--frames", type=int, default=3, help="2 or more (default: 3)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new one, for the files")
    args, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        if args.keep:
            args.keep.mkdir()
        check = Check(args, args.keep or Path(scratch))
        print("| | largest difference | limit | |\n|---|---|---|---|")
        for part in (check.exported, check.lammps, check.deviation, check.compressed):
            for name, difference, limit in part():
                failed |= (over := not difference <= limit)
                print(f"| {name} | {difference:.1e} | {limit:g} | {'FAILS' * over} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
