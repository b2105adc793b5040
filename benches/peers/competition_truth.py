"""Compares the `competition` table with the all-atom clashes between the deposited antibodies.

Usage: competition_truth.py RESULTS, after `run` with structures and `compete`. It superposes the bound chains with gemmi.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import duckdb
import gemmi
import numpy as np
from scipy.spatial import KDTree

CONTACT_DISTANCE = 4.5
CLASH_DISTANCE = 2.0
# Fewer clashing atoms can be resolved by side chains, so such a pair has no certain answer.
MIN_CLASH_COUNT = 20
# Only the domain around the epitope is superposed, because a spike has hinges.
DOMAIN_RADIUS = 25.0
VARIABLE_DOMAIN_LENGTH = 120

QUERY = """
with antibodies as (
    select m.id, m.rank, e.structure, t.heavy, t.light from matches m join entries e using (id)
    join truth t on t.id = m.id and t.number = m.truth where m.outcome = 'hit' and t.operator is null)
select [a.structure, a.heavy, a.light], [b.structure, b.heavy, b.light], competes, steric_overlap, shared_epitope
from competition join antibodies a on (a.id, a.rank) = (id_a, rank_a) join antibodies b on (b.id, b.rank) = (id_b, rank_b)
"""


@dataclass
class Antibody:
    atoms: Any
    variable_atoms: Any
    antigen_names: list[str]
    antigen_ca_positions: Any
    epitope: list[int]


def list_positions(residues: Any) -> Any:
    return np.array([atom.pos.tolist() for residue in residues for atom in residue])


@cache
def read_antibody(path: str, *chain_names: str | None) -> Antibody:
    chains = {chain.name: [r for r in chain if r.find_atom("CA", "*")] for chain in gemmi.read_structure(path)[0]}
    own_chains = [chains[name] for name in dict.fromkeys(chain_names) if name]
    # An scFv has both variable domains on one chain.
    length = VARIABLE_DOMAIN_LENGTH * (2 if chain_names[0] == chain_names[1] else 1)
    atoms = np.concatenate([list_positions(chain) for chain in own_chains])
    tree = KDTree(atoms)
    epitopes = {
        name: [index for index, r in enumerate(chain) if tree.query(list_positions([r]))[0].min() < CONTACT_DISTANCE]
        for name, chain in chains.items()
        if name not in chain_names
    }
    name = max(epitopes, key=lambda name: len(epitopes[name]))
    return Antibody(
        atoms,
        np.concatenate([list_positions(chain[:length]) for chain in own_chains]),
        [residue.name for residue in chains[name]],
        np.array([residue.find_atom("CA", "*").pos.tolist() for residue in chains[name]]),
        epitopes[name],
    )


def align_antigens(a: Antibody, b: Antibody) -> dict[int, int]:
    result = gemmi.align_string_sequences(a.antigen_names, b.antigen_names, [])
    rows = [result.add_gaps("x" * len(x.antigen_names), side) for side, x in ((1, a), (2, b))]
    is_residue = np.array([[letter != "-" for letter in row] for row in rows])
    return dict((is_residue.cumsum(axis=1) - 1).T[is_residue.all(axis=0)].tolist())


def compare_antibodies(a: Antibody, b: Antibody) -> tuple[int, int, float]:
    """Returns the numbers of clashing atoms of the variable domains and of the whole chains, and the shared epitope."""
    pairs = align_antigens(a, b)
    distances = np.linalg.norm(a.antigen_ca_positions - a.antigen_ca_positions[a.epitope].mean(axis=0), axis=1)
    indices = [index for index in pairs if distances[index] < DOMAIN_RADIUS]
    targets = [gemmi.Position(*b.antigen_ca_positions[pairs[index]]) for index in indices]
    transform = gemmi.superpose_positions(
        targets, [gemmi.Position(*x) for x in a.antigen_ca_positions[indices]]
    ).transform
    rotation, translation = np.array(transform.mat.tolist()), np.array(transform.vec.tolist())
    variable_count, whole_count = (
        int(
            np.isfinite(
                KDTree(fixed).query(moved @ rotation.T + translation, distance_upper_bound=CLASH_DISTANCE)[0]
            ).sum()
        )
        for moved, fixed in ((a.variable_atoms, b.variable_atoms), (a.atoms, b.atoms))
    )
    shared_count = len({pairs.get(index) for index in a.epitope} & set(b.epitope))
    return variable_count, whole_count, shared_count / min(len(a.epitope), len(b.epitope))


def main() -> None:
    for table in ("entries", "matches", "truth", "competition"):
        duckdb.read_parquet(f"{sys.argv[1]}/{table}/*.parquet").create_view(table)
    counts: Counter[tuple[str, str]] = Counter()
    errors = []
    for a, b, competes, _, shared_epitope in duckdb.execute(QUERY).fetchall():
        variable_count, whole_count, expected_shared = compare_antibodies(read_antibody(*a), read_antibody(*b))
        if variable_count >= MIN_CLASH_COUNT:
            category = "variable domains clash"
        elif whole_count >= MIN_CLASH_COUNT:
            category = "only constant domains clash"
        else:
            category = "borderline" if whole_count > 0 else "no clash"
        counts[category, f"competes = {competes}"] += 1
        errors.append(abs(shared_epitope - expected_shared))
    for (category, answer), count in sorted(counts.items()):
        print(f"{category}: {answer} in {count} pairs")
    print(f"mean absolute error of shared_epitope: {np.mean(errors):.3f}")


if __name__ == "__main__":
    main()
