//! The epitopes and the competition matrices of a results page.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use base64::prelude::*;
use serde_json::{Value, json};

use super::json::{EntryIndices, encode_json};
use crate::competition::{Antigen, Binder, Competition, Entry, EpitopeSet};
use crate::error::Result;
use crate::schema::competition::{AntigenRow, PairMeasures};

/// The matrix of more antibodies than this shows an evenly spaced sample. It then adds 18 MB to the page.
const MAX_MATRIX_SIZE: usize = 3000;
/// The byte of a measure that is null.
const NULL_BYTE: u8 = 255;
/// The bit that marks a competing pair in the byte of its shared epitope.
const COMPETES_BIT: u8 = 128;

/// Encodes the contacts of every antibody in `set`, and the sequences that they refer to.
pub fn encode_epitopes(set: &EpitopeSet, indices: &EntryIndices) -> Result<String> {
    let (mut sequences, mut sequence_indices, mut antibodies) = (Vec::new(), HashMap::new(), Vec::new());
    for Binder { entry, antibody } in set.iter_antibodies() {
        let chains = antibody.contacts.iter().map(|(&chain, residues)| {
            let row = &entry.chains[chain].row;
            let key = (&row.sequence, &row.residue_numbers, &row.insertion_codes);
            let sequence = *sequence_indices.entry(key).or_insert_with(|| {
                let numbering = encode_numbering(row.residue_numbers.iter().copied().map(Some));
                sequences.push(json!({"letters": row.sequence, "numbering": numbering, "codes": row.insertion_codes}));
                sequences.len() - 1
            });
            json!({"chain": row.chain, "copy": row.copy, "sequence": sequence, "residues": residues})
        });
        let other_contacts = antibody.other_contacts.iter().map(|contact| {
            let code = contact.insertion_code.as_deref().unwrap_or_default();
            format!("{} {}{code} in chain {}", contact.residue_name, contact.residue_number, contact.chain)
        });
        antibodies.push(json!({
            "entry": indices.get(&*entry.id),
            "rank": antibody.rank,
            "chains": chains.collect::<Vec<Value>>(),
            "otherContacts": other_contacts.collect::<Vec<String>>(),
        }));
    }
    encode_json(&json!({"sequences": sequences, "antibodies": antibodies}))
}

/// Encodes residue `numbers` as the index and the number of each residue that does not continue its predecessor's.
fn encode_numbering(numbers: impl Iterator<Item = Option<i32>>) -> Vec<(usize, Option<i32>)> {
    let mut expected = None;
    let is_discontinuous = |(_, number): &(usize, Option<i32>)| {
        std::mem::replace(&mut expected, number.map(|number| number.wrapping_add(1))) != *number
    };
    numbers.enumerate().filter(is_discontinuous).collect()
}

/// Compares the antibodies of `set`, and encodes each antigen that has any, the one with the most first.
pub fn encode_competition(set: &EpitopeSet, indices: &EntryIndices) -> Result<String> {
    let competition = match Competition::new(set) {
        Ok(competition) => competition,
        Err(error) => {
            log::warn!("the report has no competition matrix: {error}");
            return encode_json(&json!({"error": error.to_string(), "antigens": []}));
        }
    };
    let mut members_by_antigen: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for &index in competition.bins.iter().flatten() {
        let antigens: BTreeSet<usize> =
            competition.binders[index].antibody.sites.iter().map(|site| site.antigen).collect();
        antigens.into_iter().for_each(|antigen| members_by_antigen.entry(antigen).or_default().push(index));
    }
    let mut members_by_antigen = Vec::from_iter(members_by_antigen);
    members_by_antigen.sort_by_key(|(_, members)| std::cmp::Reverse(members.len()));
    let bin_numbers = competition.list_bin_numbers();
    let antigens = members_by_antigen.into_iter().map(|(antigen_index, all_members)| {
        let size = all_members.len().min(MAX_MATRIX_SIZE);
        let members: Vec<usize> = (0..size).map(|index| all_members[index * all_members.len() / size]).collect();
        let antibodies = all_members.iter().map(|&index| {
            let Binder { entry, antibody } = competition.binders[index];
            let columns = antibody.epitope.iter().filter(|(antigen, _)| *antigen == antigen_index);
            json!({
                "entry": indices.get(&*entry.id),
                "rank": antibody.rank,
                "bin": bin_numbers[index],
                "columns": columns.map(|(_, column)| column).collect::<Vec<_>>(),
                "matrixIndex": members.iter().position(|&member| member == index),
            })
        });
        let antigen = &set.antigens[antigen_index];
        let (entry, row, numbers) = describe_representative(set, antigen);
        json!({
            "name": &*antigen.name,
            "entry": indices.get(&*entry.id),
            "chain": row.chain,
            "sequence": {"letters": String::from_utf8_lossy(&antigen.consensus), "numbering": numbers},
            "antibodies": antibodies.collect::<Vec<Value>>(),
            "matrix": BASE64_STANDARD.encode(encode_matrix(&competition, &members)),
        })
    });
    encode_json(&json!({"antigens": antigens.collect::<Vec<Value>>()}))
}

/// Returns the entry and the row of the longest chain of `antigen`, and that chain's numbering of the columns.
fn describe_representative<'a>(
    set: &'a EpitopeSet,
    antigen: &Antigen,
) -> (&'a Entry, &'a AntigenRow, Vec<(usize, Option<i32>)>) {
    let entry = &set.entries[antigen.representative.0];
    let chain = &entry.chains[antigen.representative.1];
    let residue_indices = chain.membership.iter().flat_map(|membership| &membership.residue_indices);
    let numbers = residue_indices.map(|index| index.map(|index| chain.row.residue_numbers[index as usize]));
    (entry, &chain.row, encode_numbering(numbers))
}

/// Returns three bytes for each cell below the diagonal, row by row: the steric overlap and the shared epitope in
/// percent, and the angle in degrees.
fn encode_matrix(competition: &Competition, members: &[usize]) -> Vec<u8> {
    let encode_cell = |measures: &PairMeasures| {
        [
            measures.steric_overlap.map_or(NULL_BYTE, |overlap| (100.0 * overlap).round() as u8),
            (100.0 * measures.shared_epitope).round() as u8
                | (COMPETES_BIT * u8::from(measures.competes == Some(true))),
            measures.approach_angle.map_or(NULL_BYTE, |angle| angle.round() as u8),
        ]
    };
    let pairs = members.iter().enumerate().flat_map(|(row, a)| members[..row].iter().map(move |b| (*a, *b)));
    let cells = pairs.map(|(a, b)| competition.find_measures(a, b).map_or([NULL_BYTE, 0, NULL_BYTE], encode_cell));
    cells.flatten().collect()
}
