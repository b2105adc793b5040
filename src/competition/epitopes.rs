//! The antibodies of a results directory, with their epitopes in the columns of their antigens.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rayon::prelude::*;

use super::grouping::{Membership, group_sequences};
use crate::error::{Result, ensure};
use crate::geometry::{Kind, Point, Pose, Vector};
use crate::schema::competition::AntigenRow;
use crate::schema::history::CuratorVerdict;
use crate::schema::rows::{ContactRow, DetailTable, DetectionRow, EntryStatus, Keyed};
use crate::store::Snapshot;

/// An antibody that touches fewer residues of a chain does not bind that chain.
const MIN_CONTACT_COUNT: usize = 3;
/// Nor does it bind a chain with less than this fraction of the contacts of its main chain, such as an adjacent protomer.
const MIN_CONTACT_RATIO: f64 = 1.0 / 3.0;
/// The number of residues around an epitope that are superposed. They span about 15 Å, so a hinge elsewhere has no effect.
const SITE_RESIDUE_COUNT: usize = 80;

/// The entries that have an epitope, and their antigens.
pub struct EpitopeSet {
    /// The entries, by ascending id.
    pub entries: Vec<Entry>,
    /// The antigens, including chains that no antibody binds.
    pub antigens: Vec<Antigen>,
    /// The number of antibodies, with or without contacts, that are neither forced nor rejected by a curator.
    pub eligible_count: usize,
}

/// A protein, of which entries may have different constructs and mutants.
pub struct Antigen {
    /// `ID:CHAIN` of its longest chain.
    pub name: Arc<str>,
    /// The indices of that chain's entry, and of the chain within it.
    pub representative: (usize, usize),
    /// The most common residue of each column.
    pub consensus: Vec<u8>,
}

/// An entry with at least one contact.
pub struct Entry {
    /// The entry's id.
    pub id: Arc<str>,
    /// The protein chains near its antibodies.
    pub chains: Vec<Chain>,
    /// The detections that have contacts, by ascending rank.
    pub antibodies: Vec<Antibody>,
}

/// One copy of an antigen chain.
pub struct Chain {
    /// The stored row.
    pub row: AntigenRow,
    /// Its alignment to its antigen; `None` if its sequence is unknown or too short.
    pub membership: Option<Arc<Membership>>,
}

/// A detection with its contacts.
pub struct Antibody {
    /// The detection's rank.
    pub rank: u32,
    /// The template class.
    pub kind: Kind,
    /// The transform from the template frame to the map frame.
    pub pose: Pose,
    /// Whether it has an antibody class, and is neither forced nor rejected by a curator.
    is_eligible: bool,
    /// The indices of the residues that it touches, by index into [`Entry::chains`].
    pub contacts: BTreeMap<usize, Vec<usize>>,
    /// The contacts with glycans, nucleotides and ligands.
    pub other_contacts: Vec<ContactRow>,
    /// Its binding sites, by descending number of contacts. Only an eligible antibody has any.
    pub sites: Vec<Site>,
    /// The antigen index and the column of each residue in its sites' contacts, ascending and without repeats.
    pub epitope: Vec<(usize, u32)>,
}

/// An antibody with its entry.
#[derive(Clone, Copy)]
pub struct Binder<'a> {
    /// The entry.
    pub entry: &'a Entry,
    /// The antibody.
    pub antibody: &'a Antibody,
}

/// The part of one chain around an antibody's contacts.
pub struct Site {
    /// The index into [`EpitopeSet::antigens`].
    pub antigen: usize,
    /// The index into [`Entry::chains`].
    pub chain: usize,
    /// The column of each residue, and its Cα position in the antibody's template frame.
    pub residues: Vec<(u32, Point)>,
}

impl EpitopeSet {
    /// Reads the entries of `snapshot` with the status `ok`. Chains of at least `min_identity` are one antigen.
    pub fn read(snapshot: &Snapshot, min_identity: f32) -> Result<EpitopeSet> {
        let ok_ids = snapshot.map_entries(|entry| (entry.status == EntryStatus::Ok).then_some(entry.id))?;
        let ok_ids: HashSet<String> = ok_ids.into_iter().flatten().collect();
        let rejected_keys: HashSet<(String, Option<u32>)> = (snapshot.read_curation()?.into_iter())
            .filter_map(|row| (row.verdict == Some(CuratorVerdict::Rejected)).then_some((row.id, row.rank)))
            .collect();
        let mut contacts = read_rows_by_id::<ContactRow>(snapshot)?;
        let mut chains = read_rows_by_id::<AntigenRow>(snapshot)?;
        let (mut entries, mut eligible_count) = (Vec::new(), 0);
        for (id, mut detections) in read_rows_by_id::<DetectionRow>(snapshot)? {
            if !ok_ids.contains(&id) {
                continue;
            }
            let (contacts, rows) = (contacts.remove(&id).unwrap_or_default(), chains.remove(&id).unwrap_or_default());
            ensure!(
                rows.iter().all(AntigenRow::has_consistent_lengths),
                InvalidStore,
                "a row of entry {id} in `antigens` has columns of different lengths; screen the entry again"
            );
            detections.sort_by_key(|detection| detection.rank);
            let mut antibodies = Vec::new();
            for detection in &detections {
                let is_eligible = detection.kind.is_antibody()
                    && detection.forced != Some(true)
                    && !rejected_keys.contains(&(id.clone(), Some(detection.rank)));
                eligible_count += usize::from(is_eligible);
                antibodies.extend(Antibody::new(detection, is_eligible, &contacts, &rows));
            }
            if !antibodies.is_empty() {
                let chains = rows.into_iter().map(|row| Chain { row, membership: None }).collect();
                entries.push(Entry { id: id.into(), chains, antibodies });
            }
        }
        let antigens = assign_antigens(&mut entries, min_identity);
        entries.par_iter_mut().for_each(|Entry { chains, antibodies, .. }| {
            let eligible = antibodies.iter_mut().filter(|antibody| antibody.is_eligible);
            eligible.for_each(|antibody| antibody.locate_sites(chains));
        });
        Ok(EpitopeSet { entries, antigens, eligible_count })
    }

    /// Iterates over all antibodies, by entry and rank.
    pub fn iter_antibodies(&self) -> impl Iterator<Item = Binder<'_>> {
        self.entries.iter().flat_map(|entry| entry.antibodies.iter().map(move |antibody| Binder { entry, antibody }))
    }
}

fn read_rows_by_id<T: DetailTable>(snapshot: &Snapshot) -> Result<BTreeMap<String, Vec<T>>> {
    let mut rows: BTreeMap<String, Vec<T>> = BTreeMap::new();
    snapshot.read_details()?.into_iter().for_each(|Keyed { id, row }| rows.entry(id).or_default().push(row));
    Ok(rows)
}

/// Sets the membership of every chain of `entries`, and returns the antigens.
fn assign_antigens(entries: &mut [Entry], min_identity: f32) -> Vec<Antigen> {
    let (mut sequences, mut first_chains, mut indices_by_sequence) = (Vec::new(), Vec::new(), HashMap::new());
    let mut sequence_indices = Vec::new();
    for (entry_index, entry) in entries.iter().enumerate() {
        for (chain_index, chain) in entry.chains.iter().enumerate() {
            sequence_indices.push(*indices_by_sequence.entry(&chain.row.sequence).or_insert_with(|| {
                sequences.push(chain.row.sequence.as_bytes());
                first_chains.push((entry_index, chain_index));
                sequences.len() - 1
            }));
        }
    }
    let (groups, memberships) = group_sequences(&sequences, min_identity);
    let memberships: Vec<_> = memberships.into_iter().map(|membership| membership.map(Arc::new)).collect();
    for (chain, index) in entries.iter_mut().flat_map(|entry| &mut entry.chains).zip(sequence_indices) {
        chain.membership = memberships[index].clone();
    }
    let antigens = groups.into_iter().map(|group| {
        let representative @ (entry_index, chain_index) = first_chains[group.representative];
        let name = format!("{}:{}", entries[entry_index].id, entries[entry_index].chains[chain_index].row.chain);
        Antigen { name: name.into(), representative, consensus: group.consensus }
    });
    antigens.collect()
}

impl Antibody {
    /// Returns `None` if none of `contacts` belongs to `detection`.
    fn new(
        detection: &DetectionRow,
        is_eligible: bool,
        contacts: &[ContactRow],
        chains: &[AntigenRow],
    ) -> Option<Antibody> {
        let DetectionRow { rank, kind, pose, .. } = *detection;
        let (mut indices, mut other_contacts) = (BTreeMap::<usize, Vec<usize>>::new(), Vec::new());
        for contact in contacts.iter().filter(|contact| contact.rank == rank) {
            // Two structures of one entry can have chains of the same name.
            let named =
                chains.iter().enumerate().filter(|(_, row)| row.chain == contact.chain && row.copy == contact.copy);
            let residues = named.filter_map(|(chain, row)| {
                let index =
                    row.find_residue(contact.residue_number, contact.insertion_code.as_deref(), &contact.residue_name)?;
                let distance = (row.get_ca_position(index).coords - pose.translation.vector).norm();
                Some((distance, chain, index))
            });
            match residues.min_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((_, chain, index)) => indices.entry(chain).or_default().push(index),
                None => other_contacts.push(contact.clone()),
            }
        }
        for residues in indices.values_mut() {
            residues.sort_unstable();
            residues.dedup();
        }
        let (sites, epitope) = (Vec::new(), Vec::new());
        (!indices.is_empty() || !other_contacts.is_empty()).then_some(Antibody {
            rank,
            kind,
            pose,
            is_eligible,
            contacts: indices,
            other_contacts,
            sites,
            epitope,
        })
    }

    fn locate_sites(&mut self, chains: &[Chain]) {
        let max_count = self.contacts.values().map(Vec::len).max().unwrap_or(0);
        let min_count = MIN_CONTACT_COUNT.max((MIN_CONTACT_RATIO * max_count as f64).ceil() as usize);
        for (&chain, contacts) in self.contacts.iter().filter(|(_, contacts)| contacts.len() >= min_count) {
            let Chain { row, membership: Some(membership) } = &chains[chain] else { continue };
            let contact_positions = contacts.iter().map(|&index| row.get_ca_position(index).coords);
            let centre = Point::from(contact_positions.sum::<Vector>() / contacts.len() as f64);
            let mut residues: Vec<(u32, Point)> = (membership.columns.iter().enumerate())
                .filter_map(|(index, column)| Some(((*column)?, row.get_ca_position(index))))
                .collect();
            residues.sort_by(|a, b| (a.1 - centre).norm_squared().total_cmp(&(b.1 - centre).norm_squared()));
            let residues = (residues.iter().take(SITE_RESIDUE_COUNT))
                .map(|(column, position)| (*column, self.pose.inverse_transform_point(position)));
            self.sites.push(Site { antigen: membership.group, chain, residues: residues.collect() });
            self.epitope
                .extend(contacts.iter().filter_map(|&index| Some((membership.group, membership.columns[index]?))));
        }
        self.sites.sort_by_key(|site| std::cmp::Reverse(self.contacts[&site.chain].len()));
        self.epitope.sort_unstable();
        self.epitope.dedup();
    }
}
