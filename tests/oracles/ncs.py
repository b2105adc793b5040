"""Converts a PDB file to mmCIF with gemmi, and prints the first atom of each chain after NCS expansion as JSON."""

import json
import sys

import gemmi

structure = gemmi.read_structure(sys.argv[1])
structure.setup_entities()
structure.make_mmcif_document().write_file(sys.argv[2])
structure.expand_ncs(gemmi.HowToNameCopiedChain.AddNumber)
print(json.dumps([chain[0][0].pos.tolist() for chain in structure[0]]))
