//! The invariants that the `mmcif` and `pdb` targets check.

use crai_batch::structure::{Structure, StructureFormat, write_structure};

/// Parses `data`. If it is valid, checks its operators, and that its atoms survive a round trip through mmCIF.
pub fn check_structure(data: &[u8]) {
    let Ok(structure) = Structure::from_bytes(data) else { return };
    assert!(!structure.chains.is_empty() && structure.chains.iter().all(|chain| !chain.atoms.is_empty()));
    for operator in &structure.operators {
        assert!(operator.transform.to_matrix().iter().all(|value| value.is_finite()));
        assert!(operator.chains.is_sorted() && operator.chains.iter().all(|&index| index < structure.chains.len()));
    }
    write_structure(&structure, StructureFormat::Pdb, None);
    let copy = Structure::from_bytes(&write_structure(&structure, StructureFormat::Cif, None)).unwrap();
    assert_eq!(copy.atoms().count(), structure.atoms().count());
}
