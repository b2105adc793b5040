//! The classes of a model, each with its template.

use std::sync::{Arc, OnceLock};

use super::class::Template;
use crate::error::{Mismatch, Result, ensure};
use crate::geometry::Kind;

/// The two antibody classes, or one custom class, with their templates. Clones share the data.
#[derive(Clone, Debug)]
pub struct TemplateSet(pub(super) Arc<TemplateSetData>);

#[derive(Debug)]
pub(super) struct TemplateSetData {
    /// In the order of [`Kind::get_output_index`].
    pub classes: Vec<(Kind, Template)>,
    pub digest: OnceLock<String>,
}

impl TemplateSet {
    /// Fails unless `classes` are `fv` and `vhh`, or one custom class, with valid templates.
    pub fn new(classes: Vec<(Kind, Template)>) -> Result<TemplateSet> {
        let kinds: Vec<Kind> = classes.iter().map(|(kind, _)| *kind).collect();
        let names = format!("[{}]", kinds.iter().map(Kind::name).collect::<Vec<_>>().join(", "));
        ensure!(
            matches!(kinds[..], [Kind::Fv, Kind::Vhh] | [Kind::Custom(_)]),
            InvalidModel,
            Mismatch::new("the list of template classes", "[fv, vhh] or one other class", names)
        );
        classes.iter().try_for_each(|(kind, template)| template.validate(*kind))?;
        Ok(TemplateSet(Arc::new(TemplateSetData { classes, digest: OnceLock::new() })))
    }

    /// Iterates over the classes, in the order of [`Kind::get_output_index`].
    pub fn iter_kinds(&self) -> impl Iterator<Item = Kind> {
        self.0.classes.iter().map(|(kind, _)| *kind)
    }

    /// Returns the custom class, or `None` for the antibody classes.
    pub fn get_custom_kind(&self) -> Option<Kind> {
        self.iter_kinds().find(|kind| !kind.is_antibody())
    }

    /// Returns the template for `kind`, which must be one of this set's classes.
    pub fn get_template(&self, kind: Kind) -> &Template {
        self.find_template(kind).expect("the class is in the template set")
    }

    /// Returns the template for `kind`, or `None` if it is not one of this set's classes.
    pub fn find_template(&self, kind: Kind) -> Option<&Template> {
        self.0.classes.iter().find(|(other, _)| *other == kind).map(|(_, template)| template)
    }
}

impl PartialEq for TemplateSet {
    fn eq(&self, other: &TemplateSet) -> bool {
        self.get_digest() == other.get_digest()
    }
}
