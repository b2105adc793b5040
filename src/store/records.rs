//! Reads all rows of selected entries, so that they can be updated and committed again.

use std::collections::HashMap;

use super::snapshot::Snapshot;
use crate::error::Result;
use crate::schema::rows::{DetailTable, EntryRecord, EntryRow, Keyed};

impl Snapshot<'_> {
    /// Returns the record of each entry whose row satisfies `is_selected`, by id.
    pub fn read_records(&self, is_selected: impl Fn(&EntryRow) -> bool) -> Result<HashMap<String, EntryRecord>> {
        let mut records = HashMap::new();
        for index in 0..self.batches.len() {
            let previous_count = records.len();
            let entries = self.read_batch_entries(index)?.into_iter().filter(&is_selected);
            records.extend(entries.map(|entry| (entry.id.clone(), EntryRecord { entry, ..EntryRecord::default() })));
            if records.len() > previous_count {
                self.attach_details(index, &mut records, |record| &mut record.candidates)?;
                self.attach_details(index, &mut records, |record| &mut record.truth)?;
                self.attach_details(index, &mut records, |record| &mut record.pictures)?;
                self.attach_details(index, &mut records, |record| &mut record.contacts)?;
                self.attach_details(index, &mut records, |record| &mut record.antigens)?;
            }
        }
        Ok(records)
    }

    fn attach_details<T: DetailTable>(
        &self,
        batch_index: usize,
        records: &mut HashMap<String, EntryRecord>,
        get_rows: impl Fn(&mut EntryRecord) -> &mut Vec<T>,
    ) -> Result<()> {
        for Keyed { id, row } in self.read_batch_details([batch_index])? {
            if let Some(record) = records.get_mut(&id) {
                get_rows(record).push(row);
            }
        }
        Ok(())
    }
}
