//! Iteration over the members of a large JSON object, without building a map of them.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};

/// Calls `visit` with the key and the value of each member of the JSON object in `bytes`.
pub(super) fn visit_members<'a, T: Deserialize<'a>>(
    bytes: &'a [u8],
    visit: impl FnMut(&'a str, T),
) -> serde_json::Result<()> {
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    deserializer.deserialize_map(MemberVisitor(visit, PhantomData))?;
    deserializer.end()
}

struct MemberVisitor<F, T>(F, PhantomData<T>);

impl<'a, T: Deserialize<'a>, F: FnMut(&'a str, T)> Visitor<'a> for MemberVisitor<F, T> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry()? {
            self.0(key, value);
        }
        Ok(())
    }
}
