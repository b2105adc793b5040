"""Reads placed templates with gemmi, and prints their metadata and geometry as JSON."""

import json
import math
import sys

import gemmi
import numpy as np

structure = gemmi.read_structure(sys.argv[1])
declared_types = [entity.polymer_type for entity in structure.entities]
structure.setup_entities()
model = structure[0]


def get_range(values):
    return [min(values), max(values)]


def measure_geometry(function, *atom_specs):
    """Applies function along the first three chains. A spec is an atom name and a residue offset."""
    values = []
    for chain in list(model)[:3]:
        for i in range(len(chain) - 1):
            atoms = [chain[i + offset].find_atom(name, "*") for name, offset in atom_specs]
            if all(atoms):
                values.append(function(*(atom.pos for atom in atoms)))
    return values


def get_bond_range(*atom_specs):
    return get_range(measure_geometry(gemmi.Position.dist, *atom_specs))


def get_angle_range(*atom_specs):
    return get_range([math.degrees(v) for v in measure_geometry(gemmi.calculate_angle, *atom_specs)])


def get_torsions(*atom_specs):
    return [math.degrees(v) for v in measure_geometry(gemmi.calculate_dihedral, *atom_specs)]


def get_min_unbonded_distance(chains):
    residues = [(1000 * c + r.seqid.num, r) for c, chain in enumerate(chains) for r in chain]
    numbers = np.array([number for number, residue in residues for _ in residue])
    xyz = np.array([atom.pos.tolist() for _, residue in residues for atom in residue])
    distances = np.linalg.norm(xyz[:, None] - xyz[None], axis=2)
    return distances[abs(numbers[:, None] - numbers[None]) > 1].min()


omega = get_torsions(("CA", 0), ("C", 0), ("N", 1), ("CA", 1))
polymers = [chain.get_polymer().check_polymer_type() for chain in model]
report = {
    "cell": structure.cell.parameters,
    "declared_peptide_entities": declared_types.count(gemmi.PolymerType.PeptideL),
    "chains": [chain.name for chain in model],
    "peptides": polymers.count(gemmi.PolymerType.PeptideL),
    "last_ca": model[len(model) - 1][0]["CA"][0].pos.tolist(),
    "N-CA": get_bond_range(("N", 0), ("CA", 0)),
    "CA-C": get_bond_range(("CA", 0), ("C", 0)),
    "C-O": get_bond_range(("C", 0), ("O", 0)),
    "C-N": get_bond_range(("C", 0), ("N", 1)),
    "CA-CB": get_bond_range(("CA", 0), ("CB", 0)),
    "N-CA-C": get_angle_range(("N", 0), ("CA", 0), ("C", 0)),
    "N-CA-CB": get_angle_range(("N", 0), ("CA", 0), ("CB", 0)),
    "C-N-CA": get_angle_range(("C", 0), ("N", 1), ("CA", 1)),
    "omega_deviation": get_range([min(abs(v), 180 - abs(v)) for v in omega]),
    "chirality": get_range(get_torsions(("N", 0), ("C", 0), ("CA", 0), ("CB", 0))),
    "unbonded": get_range([get_min_unbonded_distance(list(model)[:2]), get_min_unbonded_distance([model[2]])]),
}
print(json.dumps(report))
