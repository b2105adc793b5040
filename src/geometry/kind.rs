//! The template classes that a pose can refer to.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A template class. A model has either the two antibody classes or one custom class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// A pair of heavy and light variable domains, as in a Fab or an scFv.
    Fv,
    /// A single heavy variable domain (a nanobody).
    Vhh,
    /// Another protein family, whose template is in the model file.
    Custom(ClassName),
}

impl Kind {
    /// The antibody classes, in the order of [`Kind::get_output_index`].
    pub const ALL: [Kind; 2] = [Kind::Fv, Kind::Vhh];

    /// Returns the spelling in tables and file names.
    pub fn name(&self) -> &str {
        match self {
            Kind::Fv => "fv",
            Kind::Vhh => "vhh",
            Kind::Custom(name) => name.as_str(),
        }
    }

    /// Parses the spelling in tables and file names. Any other valid [`ClassName`] is a custom class.
    pub fn from_name(name: &str) -> Option<Kind> {
        Kind::ALL.into_iter().find(|kind| kind.name() == name).or_else(|| ClassName::parse(name).map(Kind::Custom))
    }

    /// Returns whether this is one of the antibody classes.
    pub fn is_antibody(self) -> bool {
        !matches!(self, Kind::Custom(_))
    }

    /// Returns which of a network's two class outputs represents this class. A custom class uses the first.
    pub fn get_output_index(self) -> usize {
        usize::from(self == Kind::Vhh)
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Kind, D::Error> {
        let name = String::deserialize(deserializer)?;
        Kind::from_name(&name).ok_or_else(|| serde::de::Error::custom(format!("invalid class name `{name}`")))
    }
}

/// The name of a custom class: a lowercase ASCII letter, then up to 14 lowercase letters, digits or underscores.
///
/// It is stored inline and padded with zeros, so that [`Kind`] is `Copy`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClassName([u8; ClassName::MAX_LENGTH]);

impl ClassName {
    const MAX_LENGTH: usize = 15;

    fn parse(name: &str) -> Option<ClassName> {
        let is_valid = name.starts_with(|letter: char| letter.is_ascii_lowercase())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        let mut bytes = [0; ClassName::MAX_LENGTH];
        bytes.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        is_valid.then_some(ClassName(bytes))
    }

    /// Returns the name without its padding.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).expect("the name is ASCII").trim_end_matches('\0')
    }
}

impl fmt::Debug for ClassName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_names_round_trip_and_invalid_names_are_refused() {
        for name in ["fv", "vhh", "tcr", "g_protein_beta1"] {
            let kind = Kind::from_name(name).unwrap();
            assert_eq!((kind.name(), kind.is_antibody()), (name, matches!(name, "fv" | "vhh")));
            assert_eq!(serde_json::from_str::<Kind>(&serde_json::to_string(&kind).unwrap()).unwrap(), kind);
        }
        for name in ["", "TCR", "1st", "a b", "a.b", "é", "g_protein_beta12"] {
            assert_eq!(Kind::from_name(name), None, "{name}");
        }
    }
}
