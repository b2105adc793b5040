//! The number of candidates to accept regardless of their scores, in total or for each kind.

use std::fmt;
use std::str::FromStr;

use crate::error::{Classify, Error, ErrorKind, Result, bail, ensure};
use crate::geometry::Kind;

/// The largest plausible number of antibodies in one map. A decorated virus capsid has a few hundred.
pub const MAX_ANTIBODY_COUNT: u16 = 1000;
/// The largest number of kinds that one count can name. The capacity is fixed so that options remain `Copy`.
const MAX_KIND_COUNT: usize = 4;

/// The number of candidates to accept regardless of their scores. It parses from `2`, `fv=2,vhh=1` or `2 Fabs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CandidateCount {
    /// This many of the best candidates, of any kind.
    Total(usize),
    /// This many of the best candidates of each named kind. Other kinds are accepted by their scores.
    ByKind(KindCounts),
}

/// A count for each of several kinds, ordered by name. Create it by parsing a [`CandidateCount`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KindCounts([Option<(Kind, u16)>; MAX_KIND_COUNT]);

impl KindCounts {
    /// Iterates over the named kinds with their counts.
    pub fn iter(&self) -> impl Iterator<Item = (Kind, usize)> {
        self.0.iter().flatten().map(|&(kind, count)| (kind, count.into()))
    }
}

impl CandidateCount {
    /// Returns the count if it applies to all kinds together.
    pub fn get_total(self) -> Option<usize> {
        if let CandidateCount::Total(count) = self { Some(count) } else { None }
    }

    /// Fails if the count names a kind that is not among a model's `kinds`.
    pub fn check_kinds(&self, kinds: impl Iterator<Item = Kind>) -> Result<()> {
        let (CandidateCount::ByKind(counts), kinds) = (self, kinds.collect::<Vec<_>>()) else { return Ok(()) };
        let Some((kind, _)) = counts.iter().find(|(kind, _)| !kinds.contains(kind)) else { return Ok(()) };
        let names = kinds.iter().map(Kind::name).collect::<Vec<_>>().join(" and ");
        bail!(InvalidArgument, "the count {self} names the kind {}, but the model detects {names}", kind.name())
    }
}

/// Returns a function that decides whether a candidate is accepted, from its kind and from whether it passes the
/// acceptance rule. Call it once for each candidate, best first.
pub fn create_selector(mut remaining: Option<CandidateCount>) -> impl FnMut(Kind, bool) -> bool {
    move |kind, is_passing| match &mut remaining {
        Some(CandidateCount::Total(count)) => std::mem::replace(count, count.saturating_sub(1)) > 0,
        Some(CandidateCount::ByKind(counts)) => match counts.0.iter_mut().flatten().find(|term| term.0 == kind) {
            Some((_, count)) => std::mem::replace(count, count.saturating_sub(1)) > 0,
            None => is_passing,
        },
        None => is_passing,
    }
}

impl FromStr for CandidateCount {
    type Err = Error;

    fn from_str(text: &str) -> Result<CandidateCount> {
        if let Ok(count @ 1..) = text.trim().parse() {
            return Ok(CandidateCount::Total(count));
        }
        let text = text.to_lowercase().replace(" and ", ",");
        let mut terms = text.split([',', ';', '+']).map(parse_term).collect::<Result<Vec<_>>>()?;
        terms.sort_by(|a, b| a.0.name().cmp(b.0.name()));
        if let Some(pair) = terms.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            bail!(InvalidArgument, "the count names the kind {} twice; give their sum", pair[0].0.name());
        }
        ensure!(terms.len() <= MAX_KIND_COUNT, InvalidArgument, "a count can name at most {MAX_KIND_COUNT} kinds");
        Ok(CandidateCount::ByKind(KindCounts(std::array::from_fn(|index| terms.get(index).copied()))))
    }
}

/// Parses `KIND=N` or `N KIND`, in lower case.
fn parse_term(term: &str) -> Result<(Kind, u16)> {
    let parts = term.split_once('=').or_else(|| term.trim().split_once(' ').map(|(count, name)| (name, count)));
    let parts = parts.and_then(|(name, count)| Some((name.trim(), count.trim().parse().ok()?)));
    let (name, count) =
        parts.filter(|part| part.1 <= MAX_ANTIBODY_COUNT).or_kind(ErrorKind::InvalidArgument, || {
            format!(
                "expected a positive integer, or a count from 0 to {MAX_ANTIBODY_COUNT} for each kind, as in fv=2,vhh=1"
            )
        })?;
    let kind = match name {
        "fvs" | "fab" | "fabs" | "scfv" | "scfvs" => Some(Kind::Fv),
        "vhhs" | "nanobody" | "nanobodies" => Some(Kind::Vhh),
        _ => Kind::from_name(name),
    };
    Ok((kind.or_kind(ErrorKind::InvalidArgument, || format!("`{name}` is not a kind, such as fv or vhh"))?, count))
}

impl fmt::Display for CandidateCount {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            CandidateCount::Total(count) => count.fmt(formatter),
            CandidateCount::ByKind(counts) => {
                let terms: Vec<_> = counts.iter().map(|(kind, count)| format!("{}={count}", kind.name())).collect();
                terms.join(",").fmt(formatter)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_parse_to_one_canonical_form() {
        let cases = [
            (" 3", "3"),
            ("2 Fabs", "fv=2"),
            ("VHH = 0; scFv=12", "fv=12,vhh=0"),
            ("2 nanobodies and 1 Fab", "fv=1,vhh=2"),
            ("1 nanobody + 3 Fvs", "fv=3,vhh=1"),
        ];
        for (text, expected) in cases {
            let count: CandidateCount = text.parse().unwrap();
            assert_eq!((&*count.to_string(), expected.parse().ok()), (expected, Some(count)));
        }
        for text in ["", "0", "-1", "1.5", "fv", "fv=", "fv=1001", "fv=2,", "fv=1,fab=1", "=2", "2 3 fv"] {
            assert!(text.parse::<CandidateCount>().is_err(), "{text}");
        }
        let error = "500 particles".parse::<CandidateCount>().unwrap().check_kinds(Kind::ALL.into_iter()).unwrap_err();
        assert!(error.to_string().ends_with("names the kind particles, but the model detects fv and vhh"), "{error}");
    }

    #[test]
    fn selector_applies_a_count_only_to_its_kind() {
        let [fv, vhh] = Kind::ALL;
        let candidates = [(vhh, true), (fv, true), (vhh, false), (fv, false), (fv, false)];
        let cases = [
            (None, [true, true, false, false, false]),
            (Some("3"), [true, true, true, false, false]),
            (Some("fv=2"), [true, true, false, true, false]),
            (Some("vhh=0"), [false, true, false, false, false]),
        ];
        for (text, expected) in cases {
            let mut select = create_selector(text.map(|text| text.parse().unwrap()));
            assert_eq!(candidates.map(|(kind, is_passing)| select(kind, is_passing)), expected, "{text:?}");
        }
    }
}
